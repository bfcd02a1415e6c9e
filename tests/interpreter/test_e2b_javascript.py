import pytest

from tests.harness import e2b, node

pytestmark = pytest.mark.exhaustive


def test_e2bs_javascript_interpreter_sdk_works(builder, create):
    # The template's first use builds it, which takes longer than the SDK waits.
    with create():
        node.run_tests("interpreter", e2b.environment(builder))
