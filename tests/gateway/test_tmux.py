"""It is here because this folder's template `tools` has tmux."""

import time

from space.model.limits import MIB
from tests.harness.waiting import eventually


def test_an_idle_tmux_uses_no_processor_time_nor_much_memory_and_its_panes_have_dev_tty(server):
    sandbox = server.client.create("tools")
    start = "sudo tmux new -d && tmux new -d && tmux send 'echo $((6 * 7))th >/dev/tty' Enter"
    sandbox.run(start, user="user").check()

    def ticks():
        used = sandbox.run("for pid in $(pgrep tmux); do cut -d')' -f2 /proc/$pid/stat; done").stdout
        return [(fields[0], fields[11], fields[12]) for fields in map(str.split, used.splitlines())]

    def is_asleep():
        before = ticks()
        time.sleep(0.5)
        return ticks() == before and [state for state, *_ in before] == ["S", "S"]

    eventually(lambda: "42th" in sandbox.run("tmux capture-pane -p", user="user").stdout, "the pane's output")
    eventually(is_asleep, "both servers to sleep")

    # Each client closes the highest possible descriptor, for which gVisor would keep a table of 32 MiB.
    cgroup = server.machine(sandbox)[1]
    before = cgroup.held_bytes()
    sandbox.run("for n in $(seq 10); do tmux ls; done", user="user").check()
    assert cgroup.held_bytes() - before < 160 * MIB
