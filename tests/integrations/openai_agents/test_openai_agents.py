"""The OpenAI Agents SDK on real sandboxes. The tests themselves are in inside/."""

import pytest

NO_TRACING = {"OPENAI_AGENTS_DISABLE_TRACING": "1"}


@pytest.mark.exhaustive
def test_the_example(framework, server):
    printed = framework.example("openai_agents_resume.py")
    assert printed.splitlines() == ["first run: 41", "retry 0: 42", "retry 1: 42"]
    assert server.client.list(metadata={"example": "openai-agents"}) == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("module", ["runs", "session", "resume", "workspace"])
def test_inside(framework, module):
    framework.pytest(f"test_{module}.py", env=NO_TRACING).assert_all_passed()


@pytest.mark.exhaustive
def test_a_template_whose_user_is_not_root(framework, server, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM base\nUSER user\n")
    server.client.templates.build("unprivileged", tmp_path)
    framework.pytest("test_unprivileged.py", env=NO_TRACING).assert_all_passed()
