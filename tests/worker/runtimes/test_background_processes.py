"""The processes that commands leave behind."""

import pytest

from space import NotFound
from tests.harness.waiting import eventually


def test_a_daemon_is_listed_with_its_command_and_killed_with_its_children(sandbox):
    def left():
        found = sandbox.background_processes()
        return {each.command[-1]: each for each in found if each.origin_id == origin.id}

    # The second one leaves the command's session and its pipes, as a daemon does.
    script = (
        "sh -c 'trap \"echo signalled\" USR1; sleep 701 & wait; exec sleep 702' & "
        "setsid sh -c 'sleep 703 & wait' daemon >/dev/null 2>&1 & echo own"
    )
    origin = sandbox.spawn(["sh", "-c", script], user="user")
    origin.wait()
    running = sandbox.spawn(["sleep", "704"])
    found = eventually(lambda: {"701", "703"} <= (found := left()).keys() and found, "the children")
    assert (found["703"].user, found["703"].parent_pid) == ("user", found["daemon"].pid)
    assert found["703"].origin_command == ["sh", "-c", script]

    for pid in (1, running.info().pid):
        with pytest.raises(NotFound, match="no background process"):
            sandbox.kill_background(pid)
    sandbox.kill_background(found["daemon"].pid)
    assert not left().keys() & {"daemon", "703"}

    sandbox.kill_background(found["701"].parent_pid, signal=10)
    eventually(lambda: origin.output().stdout == "own\nsignalled\n", "the background's output")
    assert not origin.info().is_output_complete
    origin.kill()
    assert left() == {}
    eventually(lambda: origin.info().is_output_complete, "the end of the background's output")
    running.kill()
