"""What a call raises when its sandbox ends under it."""

import threading
from contextlib import contextmanager

import e2b
import pytest

from sdk import IS_ASYNC, IS_NEW, Output, Volume, Watch, eventually, new_only, styled, unique

GONE = e2b.SandboxNotRunningException if IS_NEW else e2b.TimeoutException
# The new SDK adds its own words only once its health probe has confirmed the end.
IN_FLIGHT = "ended before the stream completed" + ".*while the request was in flight" * IS_NEW

# Stands in for the interpreter, whose template takes minutes to build. test_interpreter.py has the real one.
ENDLESS_CELL = r"""
import socket, time
server = socket.create_server(("127.0.0.1", 49999))
print("listening", flush=True)
connection, _ = server.accept()
connection.recv(65536)
line = b'{"type": "stdout", "text": "started", "timestamp": 1}\n'
connection.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n" % (len(line), line))
time.sleep(3600)
"""


@contextmanager
def raises_gone(words):
    with pytest.raises(GONE, match=words) as raised:
        yield
    assert raised.type is GONE


def start_command(sandbox):
    command = Output(sandbox.commands.run, "on_stdout", "echo up; sleep 3600", background=True, timeout=0)
    command.wait_for("up")
    return command


@pytest.mark.parametrize("end", [lambda it: it.kill(), lambda it: it.set_timeout(1)], ids=["kill", "timeout"])
def test_commands_terminals_and_watches(create, end):
    sandbox = create()
    command = start_command(sandbox)
    follower = sandbox.commands.connect(command.pid, timeout=0)
    terminal = Output(sandbox.pty.create, "on_data", e2b.PtySize(24, 80), timeout=0)
    watch = Watch(sandbox, "/home/user", **({"timeout": 0} if IS_ASYNC else {}))
    end(sandbox)

    for handle in (command.handle, follower, terminal.handle):
        with raises_gone(IN_FLIGHT):
            handle.wait()
    if IS_ASYNC:
        with raises_gone(IN_FLIGHT):
            raise eventually(lambda: watch.exits, "the watch's end")[0]
    else:
        with raises_gone("was not found"):
            watch.seen()
    with raises_gone("was not found"):
        sandbox.commands.run("true")
    assert not sandbox.is_running()


def test_a_command_in_a_sandbox_that_saves_a_volume_as_it_ends(create):
    volume = Volume.create(unique("ending"))
    sandbox = create(volume_mounts={"/data": volume.name})
    command = start_command(sandbox)
    sandbox.kill()
    Volume.destroy(volume.volume_id)
    with raises_gone(IN_FLIGHT):
        command.handle.wait()


@new_only
def test_a_cell():
    import e2b_code_interpreter

    with styled(e2b_code_interpreter, "Sandbox").create("base") as sandbox:
        options = {"background": True, "timeout": 0, "envs": {"CODE": ENDLESS_CELL}}
        Output(sandbox.commands.run, "on_stdout", 'python3 -c "$CODE"', **options).wait_for("listening")
        killing = threading.Thread(target=e2b.Sandbox.kill, args=[sandbox.sandbox_id])
        with pytest.raises(e2b.TimeoutException, match="was killed while the request was in progress"):
            sandbox.run_code("", on_stdout=lambda _: killing.start())
        killing.join()
