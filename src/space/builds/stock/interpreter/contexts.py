"""Contexts: each runs one cell at a time, in a kernel that is replaced when it ends."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from .kernels import Kernel
from .languages import LANGUAGES, Cell
from .limits import MAX_CELLS_IN_LINE, MAX_CONTEXTS, START_WITHIN_S, Refusal
from .runs import Event, Run, error

Send = Callable[[list[Event]], Awaitable[None]]


class Context:
    def __init__(self, language: str, cwd: str) -> None:
        self.id = str(uuid.uuid4())
        self.language = language
        self.cwd = cwd
        self._kernel: Kernel | None = None
        self._turn = asyncio.Lock()
        self._in_line = 0
        self._is_removed = False

    def to_json(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    def require_room(self) -> None:
        if self._in_line >= MAX_CELLS_IN_LINE:
            raise Refusal(429, f"the context already has {MAX_CELLS_IN_LINE} cells running or waiting")

    async def warm_up(self) -> None:
        self._kernel = self._start("--warm")
        await self._kernel.wait_idle()
        if self._kernel.fate:
            raise SystemExit(f"the kernel {self._kernel.fate}")

    async def execute(self, cell: Cell, send: Send) -> None:
        """Cancelling it interrupts the cell."""
        kernel: Kernel | None = None
        run: Run | None = None
        self._in_line += 1
        try:
            async with asyncio.timeout(cell.timeout_s), self._turn:
                earlier, kernel = self._kernel, await self._wait_kernel()
                run = kernel.begin(cell)
                if earlier and earlier is not kernel and not earlier.is_mourned:
                    run.write("stderr", f"The context's state is lost: its kernel {earlier.fate}.\n")
                try:
                    while not run.ended.is_set():
                        await run.wait_news()
                        await send(run.take())
                finally:
                    kernel.interrupt()
            failure = run.error
        except TimeoutError:
            failure = await _timed_out(cell, kernel, run)
        except Refusal as refusal:
            failure = error("KernelDied", str(refusal))
        finally:
            self._in_line -= 1
        await send([*(run.take() if run else ()), *filter(None, [failure])])

    async def restart(self) -> None:
        self._stop("was restarted")
        async with self._turn:
            await self._wait_kernel()

    def remove(self) -> None:
        self._is_removed = True
        self._stop("was removed with its context")

    def _stop(self, why: str) -> None:
        if self._kernel:
            self._kernel.is_mourned = True
            self._kernel.kill(why)

    async def _wait_kernel(self) -> Kernel:
        """An idle one. The last cell may still be unwinding, after its client has gone."""
        with suppress(TimeoutError):
            async with asyncio.timeout(START_WITHIN_S):
                if kernel := self._kernel:
                    await kernel.wait_idle()
                if self._is_removed:
                    raise Refusal(404, "the context was removed")
                if not kernel or kernel.fate:
                    kernel = self._kernel = self._start()
                    await kernel.wait_idle()
                if kernel.fate:
                    raise Refusal(409, f"the kernel {kernel.fate}")
                return kernel
        self._stop("did not start in time")
        raise Refusal(409, f"the kernel did not start within {START_WITHIN_S} s")

    def _start(self, *options: str) -> Kernel:
        try:
            Path(self.cwd).mkdir(parents=True, exist_ok=True)
            return Kernel(LANGUAGES[self.language], self.cwd, *options)
        except OSError as failure:
            raise Refusal(400, f"cannot start a kernel in {self.cwd[:200]}: {failure.strerror}") from None


async def _timed_out(cell: Cell, kernel: Kernel | None, run: Run | None) -> Event | None:
    value = f"the cell did not end within {cell.timeout_s:g} s"
    if not kernel or not run:
        return error("TimeoutError", f"{value}: it was still waiting for its turn, and did not run")
    if not run.is_interrupted:  # It had ended, and only its client was late.
        return run.error
    await run.ended.wait()
    if run.error and run.error["name"] == "KernelDied":
        kernel.is_mourned = True
        return error("TimeoutError", f"{value}, and {run.error['value']}")
    # The interrupt's traceback shows where it was.
    return error("TimeoutError", f"{value}, and was interrupted", run.error["traceback"] if run.error else "")


class Contexts:
    def __init__(self, home: str) -> None:
        self._home = home
        self._by_id: dict[str, Context] = {}
        self._defaults: dict[str, Context] = {}

    def all(self) -> list[Context]:
        return list(self._by_id.values())

    def get(self, context_id: str) -> Context:
        if context_id not in self._by_id:
            raise Refusal(404, f"context {context_id[:64]} not found")
        return self._by_id[context_id]

    def default(self, language: str) -> Context:
        if language not in self._defaults:
            self._defaults[language] = self._add(language, self._home)
        return self._defaults[language]

    async def create(self, language: str, cwd: str | None) -> Context:
        context = self._add(language, str(Path(self._home, cwd or "")))
        try:
            await context.restart()
        except BaseException:
            self.remove(context)
            raise
        return context

    def remove(self, context: Context) -> None:
        context.remove()
        self._by_id.pop(context.id, None)
        if self._defaults.get(context.language) is context:
            del self._defaults[context.language]

    def _add(self, language: str, cwd: str) -> Context:
        if len(self._by_id) >= MAX_CONTEXTS:
            raise Refusal(429, f"the sandbox already has {MAX_CONTEXTS} contexts; remove one")
        context = Context(language, cwd)
        self._by_id[context.id] = context
        return context
