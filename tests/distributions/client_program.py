"""Uses each part of the SDK that has a dependency or touches this machine. It must run on any system."""

import asyncio
import signal
import tempfile
import urllib.request
from pathlib import Path

import space
from space import AsyncSandbox, Sandbox
from space.client.docker_config import logins_for

SERVE = "python3 -u -m http.server 8000 --directory /tmp/tree"


def run_commands(sandbox):
    assert sandbox.run("cat", input="é✓").stdout == "é✓"
    assert sandbox.run([Path("/bin/pwd")], cwd=Path("/usr/lib")).stdout == "/usr/lib\n"
    (process := sandbox.spawn(["sleep", "600"])).signal(signal.SIGABRT)  # 22 on Windows.
    assert process.wait().exit_code == 128 + 6


def copy_files(sandbox, local):
    (local / "up/deep").mkdir(parents=True)
    (local / "up/deep/é.txt").write_bytes(b"a\r\nb\n\x1a\xff")
    (local / "up/left.log").touch()
    (local / "up/.gitignore").write_bytes(b"*.log\r\n")
    sandbox.files.upload(local / "up", Path("/tmp/tree"), gitignore=True)
    assert sandbox.run("find /tmp/tree -perm -o=w -o -name '*.log'").check().stdout == ""
    sandbox.run("chmod 444 /tmp/tree/deep/é.txt").check()
    for _ in range(2):
        sandbox.files.download(Path("/tmp/tree"), local / "down")
        sandbox.files.download("/tmp/tree/deep/é.txt", local / "one")
    for path in ("down/deep/é.txt", "one"):
        assert (local / path).read_bytes() == b"a\r\nb\n\x1a\xff"


def forward_a_port(sandbox):
    next(iter(server := sandbox.stream(SERVE)))
    with sandbox.ports.forward(8000, local_port=0) as forward:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert opener.open(f"{forward.url}/.gitignore").read() == b"*.log\r\n"
    server.kill()


async def use_asyncio(sandbox_id):
    sandbox = await AsyncSandbox.connect(sandbox_id)
    assert (await sandbox.run("cat", input="hello")).stdout == "hello"


def main(local):
    assert all(getattr(space, name) for name in space.__all__)
    assert logins_for(["registry.invalid/app"]) == {}
    (synced := local / "synced").mkdir()
    (synced / "in").write_bytes(b"42\n")
    with Sandbox.create(host_mounts={"/src": f"{synced}:sync"}) as sandbox:
        run_commands(sandbox)
        copy_files(sandbox, local)
        forward_a_port(sandbox)
        asyncio.run(use_asyncio(sandbox.id))
        sandbox.run("mkdir /src/deep && mv /src/in /src/deep/out").check()
    assert [path.read_bytes() for path in synced.rglob("*") if path.is_file()] == [b"42\n"]
    assert (synced / "deep/out").exists()


with tempfile.TemporaryDirectory() as directory:
    main(Path(directory))
print("done")
