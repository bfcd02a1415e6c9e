"""Progress and questions, on standard error so that a command's own output stays clean."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from rich.console import Console

if TYPE_CHECKING:
    from rich.progress import Progress

_REMIND_INTERVAL_S = 20


class Terminal:
    def __init__(self, *, assume_yes: bool = False) -> None:
        self._assume_yes = assume_yes
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._lock = threading.Lock()

    def say(self, line: str) -> None:
        self._console.print(line)

    def confirm(self, question: str) -> bool:
        """Asks a yes-or-no question. Without a terminal, the answer is yes."""
        if self._assume_yes or not sys.stdin.isatty():
            return True
        print(f"{question} [Y/n] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().lower().replace(" ", "") in ("\n", "y\n", "yes\n")

    @contextmanager
    def step(self, what: str) -> Iterator[None]:
        """Shows a step's progress. Several may run at once, in different threads."""
        began = time.monotonic()
        with self._spinning(what) if self._console.is_terminal else self._reminding(what):
            yield
        self.say(f"{what}: done in {time.monotonic() - began:.1f} s")

    @cached_property
    def _spinners(self) -> "Progress":
        from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        return Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
        )

    @contextmanager
    def _spinning(self, what: str) -> Iterator[None]:
        with self._lock:
            task = self._spinners.add_task(what, total=None)
            self._spinners.start()
        try:
            yield
        finally:
            with self._lock:
                self._spinners.remove_task(task)
                if not self._spinners.tasks:
                    self._spinners.stop()

    @contextmanager
    def _reminding(self, what: str) -> Iterator[None]:
        ended = threading.Event()

        def remind() -> None:
            while not ended.wait(_REMIND_INTERVAL_S):
                self.say(f"{what}: still working")

        self.say(f"{what} ...")
        threading.Thread(target=remind, daemon=True).start()
        try:
            yield
        finally:
            ended.set()
