import pytest

from tests.harness import e2b


@pytest.mark.exhaustive
@pytest.mark.parametrize("style", ["sync", "async"])
def test_e2bs_code_interpreter(builder, create, style):
    create().delete()  # Space's own client waits for the template's first build.
    e2b.run_tests("new", style, "interpreter", e2b.environment(builder))
