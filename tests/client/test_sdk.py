import asyncio
import gc
import inspect
import pickle
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import space
from space import AsyncClient, AsyncProcess, AsyncSandbox, Client, Process, Sandbox
from space.client.connections import ConnectionPool
from space.client.httpx_transports import HttpxPool
from space.model.frames import MEDIA_TYPE
from space.tasks import in_background
from tests.harness.waiting import WAIT_TIMEOUT_S, eventually


@pytest.fixture
def configured(server, monkeypatch):
    monkeypatch.setenv("SPACE_API_URL", server.url)
    monkeypatch.setenv("SPACE_API_KEY", server.api_key)
    monkeypatch.delenv("SPACE_DATA_PLANE_URL", raising=False)


def test_a_sandbox_lasts_as_long_as_its_block(configured):
    with Sandbox.create() as sandbox:
        assert Sandbox.connect(sandbox.id).run("echo hi").stdout == "hi\n"
    with pytest.raises(space.NotFound):
        sandbox.info()


def test_the_same_with_asyncio(configured):
    async def main():
        async with await AsyncSandbox.create(name="async") as sandbox:
            results = await asyncio.gather(*(sandbox.run(["echo", str(n)]) for n in range(10)))
            assert [result.stdout for result in results] == [f"{n}\n" for n in range(10)]
            assert [output async for output in await sandbox.stream("echo e >&2")] == [
                space.Output("stderr", b"e\n")
            ]
        with pytest.raises(space.NotFound):
            await sandbox.info()

    asyncio.run(main())


@pytest.mark.parametrize("twins", [(Client, AsyncClient), (Sandbox, AsyncSandbox), (Process, AsyncProcess)])
def test_both_sdks_offer_the_same(twins):
    blocking, asynchronous = (
        {
            name: list(inspect.signature(method).parameters)
            for name, method in inspect.getmembers(kind, callable)
            if not name.startswith("_")
        }
        for kind in twins
    )
    assert blocking == asynchronous != {}


def test_the_blocking_sdk_works_in_threads_and_inside_an_event_loop(sandbox):
    async def in_a_notebook():
        return sandbox.run("echo loop").stdout

    assert asyncio.run(in_a_notebook()) == "loop\n"
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda n: sandbox.run(f"exit {n}").exit_code, range(16))) == list(range(16))


def test_cancelling_a_run_kills_its_command(server, sandbox):
    async def main():
        async with AsyncClient(server.url, server.api_key) as client:
            same = await client.connect(sandbox.id)
            running = asyncio.ensure_future(same.run("touch /tmp/running; sleep 3600"))
            await same.run("until [ -e /tmp/running ]; do sleep 0.1; done")
            running.cancel()
            await asyncio.wait([running])

    asyncio.run(main())
    assert sandbox.processes() == []


def test_cancelling_a_create_leaves_no_sandbox(server):
    async def main():
        async with AsyncClient(server.url, server.api_key) as client:
            creating = asyncio.ensure_future(client.create(memory_mib=130, metadata={"cancelled": True}))
            while not await client.list(metadata={"cancelled": True}):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            assert creating.cancel()
            await asyncio.wait([creating])

    asyncio.run(main())
    eventually(lambda: not server.client.list(metadata={"cancelled": True}), "its deletion")


def test_check_raises_with_the_commands_last_words(sandbox):
    with pytest.raises(space.CommandFailed, match=r"exit code 9 \(exited\): \\x1b\[2Jbad") as failed:
        sandbox.run(r"printf '\033[2Jbad' >&2; exit 9").check()
    assert pickle.loads(pickle.dumps(failed.value)).result.exit_code == 9


def test_paths_and_durations_may_be_given_as_elsewhere(sandbox):
    assert sandbox.run([Path("/bin/pwd")], cwd=Path("/tmp"), timeout="5m").stdout == "/tmp\n"


def test_a_misspelt_option_is_refused(sandbox):
    with pytest.raises(TypeError, match=r"'timeout_s'; there are cwd, .*stdin, timeout, user"):
        sandbox.run("true", timeout_s=1)


def test_errors_say_what_to_mend(api):
    with pytest.raises(space.Unauthorized, match="not valid"):
        Client(api.url, "spk_wrong").list()
    with pytest.raises(space.InvalidRequest, match="must look like"):
        Client("localhost:8080", api.api_key)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(space.ServiceUnavailable, match="cannot reach Space"):
            Client(f"http://127.0.0.1:{closed.getsockname()[1]}", "spk_any").list()


def test_the_local_key_is_never_sent_to_another_server(server, monkeypatch):
    for name in ("SPACE_API_KEY", "SPACE_API_TOKEN", "SPACE_API_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SPACE_DATA_DIR", str(server.installation.data_dir))
    assert Client().list() == server.client.list()
    with pytest.raises(space.Unauthorized, match="no API key"):
        Client("https://space.example.com")


def test_the_sdk_loads_nothing_of_the_server():
    script = "import sys; from space import Sandbox; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert loaded & {"http", "httpx", "fastapi", "asyncpg", "pydantic", "uvicorn", "httptools"} == {"http"}


@pytest.mark.parametrize("module", [space, space.client])
def test_the_sdks_names_can_be_listed(module):
    assert {"Sandbox", "NotFound", "policy"} <= set(module.__all__) <= set(dir(module))


def test_each_small_call_is_one_request_on_the_same_connection(server, sandbox, monkeypatch):
    def recording(method, results):
        return lambda *arguments: results.append(method(*arguments)) or results[-1]

    replies, opened = [], []
    monkeypatch.setattr(ConnectionPool, "send", recording(ConnectionPool.send, replies))
    monkeypatch.setattr(ConnectionPool, "_connect", recording(ConnectionPool._connect, opened))
    with Client(server.url, server.api_key) as client:
        same = Sandbox(sandbox.id, client)
        assert same.run("echo hi").stdout == "hi\n"
        assert same.files.write("/tmp/small", "text").size_bytes == 4
        assert same.files.read("/tmp/small") == b"text"
        assert [output.data for output in same.stream("printf x")] == [b"x"]
        assert same.run("exit 1").exit_code == 1
    assert (len(replies), len(opened)) == (5, 1)
    assert replies[0].headers["content-type"] == MEDIA_TYPE


def test_an_abandoned_stream_can_be_collected_in_the_middle_of_a_request(server, sandbox):
    client = Client(server.url, server.api_key)
    http = client._twin._http
    http.transport._pool = pool = HttpxPool(http.address)  # As behind a proxy. The other pool has no lock.
    gc.disable()
    try:
        process = client.connect(sandbox.id).stream("echo begun; yes | head -c 50M; touch /tmp/unblocked")
        next(events := iter(process))
        time.sleep(3)  # So that every buffer on the way is full, which is the hard case.
        cycle = [process, events]
        cycle.append(cycle)
        del process, events, cycle

        def collect_under_the_pools_lock():
            with pool._client._transport._pool._optional_thread_lock:
                gc.collect()

        in_background(collect_under_the_pools_lock).result(WAIT_TIMEOUT_S)
    finally:
        gc.enable()
    # A reader that was still there would hold the command up.
    eventually(lambda: sandbox.files.exists("/tmp/unblocked"), "the command to go on")
    client.close()
