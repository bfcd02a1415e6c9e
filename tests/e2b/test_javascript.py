"""E2B's JavaScript SDK, unmodified, on real sandboxes. The tests themselves are in javascript/."""

import pytest

from tests.harness import node

# tests/interpreter/ runs that file, since it has the template.
_AREAS = sorted({file.name.split(".")[0] for file in node.SUITE.glob("*.test.mjs")} - {"interpreter"})
_MARKS = {"sandboxes": [], "commands": pytest.mark.slow, "files": pytest.mark.slow}


@pytest.mark.parametrize(
    "area", [pytest.param(area, marks=_MARKS.get(area, pytest.mark.exhaustive)) for area in _AREAS]
)
def test_the_sdk_works(server, e2b_env, area):
    node.run_tests(area, e2b_env)
