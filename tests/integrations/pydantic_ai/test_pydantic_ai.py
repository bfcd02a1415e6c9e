import pytest


def test_conformance(framework):
    framework.pytest("test_conformance.py").assert_all_passed(48)


@pytest.mark.exhaustive
def test_workspaces(framework):
    framework.pytest("test_workspaces.py").assert_all_passed()


@pytest.mark.exhaustive
def test_example(framework, server):
    assert framework.example("pydantic_ai_agent.py").splitlines() == [
        "wrote: 42",
        "attempt 'sed -i s/6/7/ answer.py': 49",
        "attempt 'sed -i s/7/8/ answer.py': 48",
        "original: 42",
    ]
    assert not [info for info in server.client.list() if "pydantic_ai" in info.metadata]
