"""The unit for a single host. The tests stand in for systemd, which need not be running here."""

import configparser
import os
import shlex
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack

import pytest

from space import Client
from tests.harness.waiting import WAIT_TIMEOUT_S
from tools import ROOT

UNIT = ROOT / "deploy/systemd/space.service"
PROGRAM = "/usr/local/bin/space"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    def complaints(text):
        (unit := tmp_path / UNIT.name).write_text(text.replace(PROGRAM, str(ROOT / "bin/space")))
        done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
        return [line for line in done.stderr.splitlines() if UNIT.name in line], done.returncode

    assert complaints(UNIT.read_text()) == ([], 0)
    assert complaints(UNIT.read_text().replace("KillMode", "KillMood"))[0]


@pytest.mark.slow
def test_sandboxes_outlive_the_units_crash_and_its_restart(own_server):
    own_server.may_log_tracebacks = True
    unit = configparser.ConfigParser()
    unit.read(UNIT)
    service = unit["Service"]
    assert (service["Type"], service["KillMode"], service["Restart"]) == ("notify", "process", "on-failure")
    start, stop = (shlex.split(service[key].removeprefix(PROGRAM)) for key in ("ExecStart", "ExecStop"))

    with ExitStack() as stack:
        notified = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        notified.bind(f"\0{own_server.installation.id}")
        notified.settimeout(WAIT_TIMEOUT_S)
        own_server.env["NOTIFY_SOCKET"] = f"@{own_server.installation.id}"

        def started():
            main = stack.enter_context(own_server.spawn(*start, stdout=None, stderr=None))
            stack.callback(main.kill)
            assert notified.recv(64) == b"READY=1"
            installation = own_server.installation
            url, key = installation.url_file.read_text(), installation.api_key_file.read_text().strip()
            return main, stack.enter_context(Client(url, key))

        main, client = started()
        sandbox = client.create(idle_timeout="1h")
        pid = sandbox.run("sleep 9999 >/dev/null 2>&1 & echo $!").stdout.strip()

        os.kill(own_server.pid("supervisor"), signal.SIGKILL)
        assert main.wait(WAIT_TIMEOUT_S) != 0
        main, client = started()
        assert [info.id for info in client.list(state="running")] == [sandbox.id]

        own_server.cli(*stop)
        assert main.wait(WAIT_TIMEOUT_S) == 0
        main, client = started()
        assert [info.id for info in client.list(state="suspended")] == [sandbox.id]
        assert client.connect(sandbox.id).run(f"cat /proc/{pid}/comm").stdout == "sleep\n"
