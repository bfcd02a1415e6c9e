"""A progress bar for transfers. It shows only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def bar(label: str) -> Iterator[tuple[Callable[[int, int | None], None], Callable[[str], None]]]:
    """Yields a function that advances the bar, and one that ends it and prints a line of the log."""
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    shown = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        *columns,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    task = shown.add_task(label, total=None)

    def on_progress(done: int, total: int | None) -> None:
        if sys.stderr.isatty():
            shown.start()
            shown.update(task, completed=done, total=total)

    def end() -> None:
        if shown.live.is_started:
            shown.stop()

    def on_log(line: str) -> None:
        end()
        print(line, file=sys.stderr, flush=True)

    try:
        yield on_progress, on_log
    finally:
        end()
