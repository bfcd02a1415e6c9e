"""The Python kernel: takes cells from the server, and runs them in IPython."""

import asyncio
import importlib
import json
import os
import signal
import site
import sys
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import RLock
from typing import Any

from .limits import MAX_LINE_BYTES
from .runs import Event
from .seeds import Seeds
from .shell import Shell

_WARM_UP = """
import matplotlib.pyplot as plt, numpy, pandas, PIL.Image
display(pandas.DataFrame({"a": numpy.arange(3)}).describe())
plt.plot([1, 2], label="a"); plt.title("a"); plt.legend(); plt.show()
raise ValueError
"""


class PythonKernel:
    def __init__(self, cells_fd: int, events_fd: int) -> None:
        for fd in (cells_fd, events_fd):
            os.set_inheritable(fd, False)
        self._cells = os.fdopen(cells_fd, "rb")
        self._events_fd = events_fd
        self._sending = RLock()
        self._pid = os.getpid()
        self._is_in_cell = False
        self._loop = asyncio.new_event_loop()
        self._seeds = Seeds()
        self._shell = Shell.create(self._show, self._run_awaiting)

    def warm_up(self) -> None:
        """Loads what the first table, plot and traceback need, and leaves no trace in the namespace."""
        self._shell.run_cell(_WARM_UP, store_history=False)
        self._shell.reset()

    def serve(self) -> None:
        self._send({"type": "ready"})
        while line := self._next_line():
            asked = json.loads(line)
            self._seeds.renew_if_cloned()
            importlib.invalidate_caches()  # For packages that were installed since the last cell.
            with _variables(asked["env"]):
                failure = self._run(asked["code"])
            if os.getpid() != self._pid:  # The cell forked, and this is the child.
                os._exit(0)
            if failure:
                self._send(failure)
            self._send({"type": "done"})

    def _run(self, code: str) -> Event | None:
        signal.signal(signal.SIGINT, self._on_interrupt)  # The last cell may have set its own.
        try:
            try:
                self._is_in_cell = True
                self._send({"type": "started"})
                return self._shell.execute(code)
            finally:
                self._is_in_cell = False
                for stream in (sys.stdout, sys.stderr):
                    with suppress(Exception):  # The cell may have replaced it with anything.
                        stream.flush()
        except BaseException as failure:  # noqa: BLE001
            return self._shell.describe(failure)

    def _on_interrupt(self, *_: object) -> None:
        if self._is_in_cell:
            raise KeyboardInterrupt

    def _next_line(self) -> bytes:
        """Meanwhile, the tasks that cells have started go on."""
        if self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        has_cell = asyncio.Event()
        self._loop.add_reader(self._cells, has_cell.set)
        while not has_cell.is_set():
            with suppress(SystemExit, KeyboardInterrupt, RuntimeError):  # A task's, or its `loop.stop()`.
                self._loop.run_until_complete(has_cell.wait())
        self._loop.remove_reader(self._cells)
        return self._cells.readline()

    def _run_awaiting(self, cell: Coroutine[Any, Any, Any]) -> Any:
        task = self._loop.create_task(cell)
        try:
            return self._loop.run_until_complete(task)
        except KeyboardInterrupt:
            task.cancel()  # Or it would go on after its cell.
            return self._loop.run_until_complete(task)

    def _show(self, result: Event) -> None:
        if self._is_in_cell and os.getpid() == self._pid:
            self._send(result)

    def _send(self, event: Event) -> None:
        if len(line := json.dumps(event)) > MAX_LINE_BYTES:
            line = json.dumps({name: event[name] for name in event.keys() - {"chart", "data", "json"}})
        # The first line break ends any line that an interrupt has cut short.
        unsent = memoryview(f"\n{line}\n".encode())
        with self._sending:
            while unsent:
                unsent = unsent[os.write(self._events_fd, unsent) :]


@contextmanager
def _variables(env: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in env}
    os.environ.update(env)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def main() -> None:
    *options, cells_fd, events_fd = sys.argv[1:]
    sys.argv = [""]  # Or a cell's argparse would read ours.
    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    # pip installs there for this user, and Python looks there only if it existed at the start.
    if not (own := Path(site.getusersitepackages())).exists():
        with suppress(OSError):
            own.mkdir(parents=True)
            first = min(map(sys.path.index, set(site.getsitepackages()) & set(sys.path)))
            sys.path.insert(first, str(own))
    kernel = PythonKernel(int(cells_fd), int(events_fd))
    if "--warm" in options:
        kernel.warm_up()
    sys.path.insert(0, "")  # Only now, so that a user's `random.py` cannot break the start.
    kernel.serve()


if __name__ == "__main__":
    main()
