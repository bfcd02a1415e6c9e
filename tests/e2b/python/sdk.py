"""One blocking face for an SDK's sync and async classes, so that each test is written once."""

import asyncio
import inspect
import os
import threading
import time
import uuid
from contextlib import suppress
from importlib.metadata import version
from urllib.parse import urlsplit

import e2b
import httpcore
import httpx
import pytest

# An SDK fills any gap here with the address of E2B's own service.
for _name in ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL", "E2B_DOMAIN"):
    assert urlsplit("//" + os.environ[_name].removeprefix("http://")).hostname in ("127.0.0.1", "localhost")

IS_NEW = version("e2b") != "2.21.1"
IS_ASYNC = os.environ["SDK_STYLE"] == "async"
PATIENCE_S = 240
UNKNOWN_ID = "0123456789abcdef" * 2

new_only = pytest.mark.skipif(not IS_NEW, reason="the old SDK lacks this")
old_only = pytest.mark.skipif(IS_NEW, reason="the new SDK lacks this")
async_only = pytest.mark.skipif(not IS_ASYNC, reason="the sync classes lack this")

http = httpx.Client(trust_env=False, timeout=PATIENCE_S)

_loop = asyncio.new_event_loop()
threading.Thread(target=_loop.run_forever, daemon=True).start()


class _Blocking:
    """Makes each call on the event loop, which runs on between calls as a program's would."""

    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        found = getattr(self._target, name)
        return _Blocking(found) if callable(found) else _wrapped(found)

    def __call__(self, *arguments, **options):
        async def call():
            result = self._target(*_unwrapped(arguments), **_unwrapped(options))
            return await result if inspect.isawaitable(result) else result

        return _wrapped(asyncio.run_coroutine_threadsafe(call(), _loop).result())

    def __enter__(self):
        return self.__aenter__()

    def __exit__(self, *error):
        return self.__aexit__(*error)

    def __iter__(self):
        while True:
            try:
                yield self.__anext__()
            except StopAsyncIteration:
                return


def _wrapped(value):
    if isinstance(value, list):
        return [_wrapped(item) for item in value]
    methods = inspect.getmembers_static(type(value), inspect.iscoroutinefunction)
    return _Blocking(value) if methods or inspect.isasyncgen(value) else value


def _unwrapped(value):
    if type(value) is dict:
        return {key: _unwrapped(item) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(_unwrapped(item) for item in value)
    return value._target if isinstance(value, _Blocking) else value


def styled(owner, name):
    """The class of that name, or its async twin."""
    return _Blocking(getattr(owner, f"Async{name}")) if IS_ASYNC else getattr(owner, name)


Sandbox = styled(e2b, "Sandbox")
Volume = styled(e2b, "Volume")
Template = styled(e2b, "Template")
Secret = styled(e2b, "Secret") if IS_NEW else None


def eventually(condition, what):
    """The first true result of `condition`."""
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.1)
    return result


def with_short_timeout(start):
    """The result of `start(timeout)`. The timeout covers the start too, so a busy host gets a longer one."""
    for timeout in (2, 10):
        with suppress(e2b.TimeoutException, httpcore.ReadTimeout):
            return start(timeout)
    return start(50)


def unique(prefix):
    return f"{prefix}-{uuid.uuid4().hex[:10]}"


def pages(paginator):
    found = []
    while paginator.has_next:
        found.append(paginator.next_items())
    return found


def everything(paginator):
    return [item for page in pages(paginator) for item in page]


def sh(sandbox, command, **options):
    return sandbox.commands.run(command, **options).stdout.removesuffix("\n")


def pids(sandbox):
    return [process.pid for process in sandbox.commands.list()]


def visit(sandbox, port, path="/", method="GET", headers=None, **options):
    """No name resolves here, so this connects to the server and names the port's host in `Host`."""
    headers = {"Host": sandbox.get_host(port)} | (headers or {})
    return http.request(method, os.environ["E2B_SANDBOX_URL"] + path, headers=headers, **options)


def chunks(*parts):
    """The kind of iterable that this style uploads."""

    async def later():
        for part in parts:
            yield part

    return later() if IS_ASYNC else iter(parts)


def stream_input(module, pid, parts):
    if not IS_ASYNC:
        module.stream_input(pid, iter(parts))
        return
    with module.stream_input(pid) as stream:
        for part in parts:
            stream.send(part)


class Output:
    """What a process has written so far. A sync handle is iterated for it; an async one calls back."""

    def __init__(self, start, callback, *arguments, **options):
        self._parts = []
        self.handle = start(*arguments, **options, **({callback: self._parts.append} if IS_ASYNC else {}))
        self.pid = self.handle.pid
        self._events = None if IS_ASYNC else iter(self.handle)

    @property
    def text(self):
        data = b"".join(part.encode() if isinstance(part, str) else part for part in self._parts)
        return data.decode(errors="replace")

    def wait_for(self, text):
        if IS_ASYNC:
            eventually(lambda: text in self.text, repr(text))
        while text not in self.text:
            event = next(self._events, None)
            assert event, f"{text!r} is not in {self.text!r}"
            self._parts.append(event[0] or event[2] or "")


class Watch:
    """A sync watch is polled; an async one calls back."""

    def __init__(self, sandbox, path, **options):
        self.events, self.exits = [], []
        if IS_ASYNC:
            options |= {"on_event": self.events.append, "on_exit": self.exits.append}
        self.handle = sandbox.files.watch_dir(path, **options)

    def seen(self):
        if not IS_ASYNC:
            self.events += self.handle.get_new_events()
        return [(event.type.value, event.name) for event in self.events]

    def wait_for(self, kind, name):
        eventually(lambda: (kind, name) in self.seen(), f"{kind} of {name}")
        return self.events[self.seen().index((kind, name))]
