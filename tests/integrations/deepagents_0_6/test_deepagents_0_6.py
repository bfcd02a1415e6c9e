"""deepagents 0.6, whose contract is the one that the conformance suite checks."""

import pytest

pytestmark = pytest.mark.exhaustive


def test_conformance(framework):
    outcomes = framework.pytest("test_backend.py::TestSpace")
    outcomes.passed.remove("test_no_overrides_DO_NOT_OVERRIDE")  # It checks the subclass, not the backend.
    outcomes.assert_all_passed(85)


def test_backend(framework):
    framework.pytest("test_backend.py", "-k", "not TestSpace").assert_all_passed()


def test_example(framework):
    assert framework.example("deepagents_agent.py").splitlines() == [
        "first try: 41",
        "after the fix: 42",
        "after the rollback: 41",
    ]
