import pytest

pytestmark = pytest.mark.exhaustive

OFFLINE = {
    "DEEPAGENTS_CODE_NO_UPDATE_CHECK": "1",
    "DEEPAGENTS_CODE_OFFLINE": "1",
    "DEEPAGENTS_CODE_AUTO_UPDATE": "0",
    "DEEPAGENTS_CODE_OLLAMA_DISCOVERY": "0",
    "DEEPAGENTS_CODE_PLUGIN_AUTO_UPDATE": "0",
    "DEEPAGENTS_CODE_PRICES_AUTO_UPDATE": "0",
    "LANGGRAPH_CLI_NO_ANALYTICS": "1",
    "LANGGRAPH_NO_VERSION_CHECK": "true",
}
CONFIG = """
[models.providers.scripted]
class_path = "scripted:Model"
models = ["one"]

[sandboxes.providers.space]
class_path = "space.integrations.deepagents_code:SpaceProvider"
params = { env = { GREETING = "hello" } }
"""


def test_provider(framework):
    framework.pytest("test_provider.py", env=OFFLINE).assert_all_passed()


def test_the_command_line(framework, server):
    (framework.home / ".deepagents").mkdir()
    (framework.home / ".deepagents/config.toml").write_text(CONFIG)
    script = (framework.integration.tests / "inside/scripted.py").read_text()
    (framework.prefix / "lib/python3.14/site-packages/scripted.py").write_text(
        script
    )  # It ignores PYTHONPATH.
    options = ["--sandbox", "space", "--model", "scripted:one", "--shell-allow-list", "all"]
    done = framework.run("dcode", *options, "--quiet", "--non-interactive", "Look around.", env=OFFLINE)
    assert "/.space\n/workspace\nhello\n" in done.stdout
    assert not [info for info in server.client.list() if "deepagents_code" in info.metadata]
