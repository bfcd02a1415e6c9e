"""E2B's own command line, unmodified, on real sandboxes."""

import json
import re
import subprocess
from itertools import takewhile
from pathlib import Path

import pytest

from tests.harness import node
from tests.harness.e2b_box import Box
from tests.harness.terminal import Window
from tests.harness.waiting import WAIT_TIMEOUT_S, eventually

pytestmark = pytest.mark.exhaustive


class E2bCli:
    def __init__(self, e2b_env, home):
        self._program = node.modules_of(Path(__file__).parent / "cli", "e2b-cli") / "@e2b/cli/dist/index.js"
        # Its only other requests are the update check, and those of a login that is saved in the home.
        self._env = {name: value for name, value in e2b_env.items() if name.startswith("E2B_")}
        self._env |= {"PATH": node.path_with_node(), "HOME": str(home), "NO_UPDATE_NOTIFIER": "1"}

    def spawn(self, *arguments, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            ["node", self._program, *arguments], env=self._env, text=True, **pipes | options
        )

    def __call__(self, *arguments, given=None, status=0):
        """Returns what it printed, with its errors if it is expected to fail."""
        with self.spawn(*arguments, **({"stdin": subprocess.PIPE} if given else {})) as process:
            try:
                stdout, stderr = process.communicate(given, WAIT_TIMEOUT_S)
            finally:
                process.kill()
        assert process.returncode == status, stdout + stderr
        return stdout + stderr if status else stdout

    def listed(self, *options):
        return {each["sandboxId"] for each in json.loads(self("sandbox", "list", "-f", "json", *options))}

    def logs(self, sandbox_id, *options):
        printed = self("sandbox", "logs", "--format", "json", *options, sandbox_id)
        return [json.loads(line) for line in printed.splitlines() if line]


@pytest.fixture
def e2b(server, e2b_env, tmp_path):
    return E2bCli(e2b_env, tmp_path)


def test_create_list_exec_pause_and_kill(e2b):
    sandbox = e2b("sandbox", "create", "--detach").strip()
    assert re.search(rf"{sandbox} +base +base .* Running", e2b("sandbox", "list"))
    assert json.loads(e2b("sandbox", "info", "-f", "json", sandbox))["state"] == "running"
    assert e2b("sandbox", "exec", sandbox, "tr", "a-z", "A-Z", given="piped\n") == "PIPED\n"
    e2b("sandbox", "exec", sandbox, "exit 3", status=3)
    eventually(lambda: "cpuUsedPct" in e2b("sandbox", "metrics", "--format", "json", sandbox), "a sample")

    e2b("sandbox", "pause", sandbox)
    assert sandbox in e2b.listed("--state", "paused")
    e2b("sandbox", "resume", sandbox)
    assert "has been killed" in e2b("sandbox", "kill", sandbox)
    assert sandbox not in e2b.listed("--state", "running,paused")
    assert "wasn't found" in e2b("sandbox", "info", sandbox, status=1)


def test_kill_all_spares_what_does_not_match(server, e2b):
    doomed, spared = (Box(server, metadata={"batch": batch}) for batch in ("one two", "other"))
    assert e2b.listed("--metadata", "batch=one two") == {doomed.id}
    assert "Killed 1 running" in e2b("sandbox", "kill", "--all", "--metadata", "batch=one two")
    assert e2b.listed() & {doomed.id, spared.id} == {spared.id}


def test_connect_is_a_terminal(server, e2b):
    box = Box(server, timeout=900)
    with Window(e2b, "sandbox", "connect", "--env", "WORD=é", "--cwd", "/tmp", box.id) as window:
        window.until("$ ")
        window.type("echo $WORD $PWD $(whoami) $(stty size)\r")
        window.until("é /tmp user 30 100")
        window.type("until stty size | grep -q 120; do sleep 0.1; done; echo w$((1+1))\r")
        window.resize(120, 40)
        window.until("w2")
        window.type("sh -c 'echo s$((1+1)); exec sleep 3600'\r")
        window.until("s2")
        window.type("\x03")
        window.until("$ ")
        window.type("exit 0\r")
        assert window.process.wait(WAIT_TIMEOUT_S) == 0
    assert box.native.info().state == "running"


def test_a_sandbox_that_is_created_with_a_terminal_ends_with_it(server, e2b):
    with Window(e2b, "sandbox", "create") as window:
        sandbox = re.search(rb"sandbox/([0-9a-f]{32})", window.until("$ "))[1].decode()
        window.type("exit\r")
        assert window.process.wait(WAIT_TIMEOUT_S) == 0
    eventually(lambda: server.http.get(f"/sandboxes/{sandbox}").status_code == 404, "its timeout")


def test_a_kill_ends_the_terminal(server, e2b):
    box = Box(server, timeout=900)
    with Window(e2b, "sandbox", "connect", box.id) as window:
        window.until("$ ")
        e2b("sandbox", "kill", box.id)
        assert window.process.wait(WAIT_TIMEOUT_S) == 1


def test_logs(server, e2b):
    box = Box(server, timeout=900)
    box.native.run("echo out; echo err >&2; exit 3")
    [ended] = eventually(lambda: e2b.logs(box.id, "--level", "warn", "--loggers", "process"), "the end")
    assert (ended["stdout"], ended["stderr"], ended["exit_code"]) == ("out\n", "err\n", "3")

    with e2b.spawn("sandbox", "logs", "--follow", box.id) as follower:
        try:
            before = list(takewhile(lambda line: "Process ended" not in line, follower.stdout))
            box.native.run(["echo", "later"])
            assert any("stdout: 'later" in re.sub(r"\x1b\[\d+m", "", line) for line in follower.stdout)
            e2b("sandbox", "kill", box.id)
            after = follower.communicate(timeout=WAIT_TIMEOUT_S)[0]
        finally:
            follower.kill()
    assert "Sandbox is running" in "".join(before)
    assert (follower.returncode, "Stopped printing logs" in after) == (0, True)
    assert e2b.logs(box.id)[-1]["message"] == "Sandbox is deleted"
    assert "not found" in e2b("sandbox", "logs", "0" * 32, status=1)


def test_templates_are_listed_and_deleted(server, e2b):
    server.client.templates.tag("base", "for-the-cli")
    assert re.search(r"Private +for-the-cli", e2b("template", "list"))
    e2b("template", "delete", "--yes", "for-the-cli")
    assert "for-the-cli" not in e2b("template", "list")
