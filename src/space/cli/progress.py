"""A progress bar for transfers. It shows only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def bar(label: str) -> Iterator[tuple[Callable[[int, int | None], None], Callable[[str], None]]]:
    """Yields a function that advances the bar, and one that ends it and prints a line of the log."""
    if not sys.stderr.isatty():
        yield lambda done, total: None, _print_log
        return
    from rich import progress
    from rich.console import Console

    shown = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    task = shown.add_task(label, total=None)

    def on_progress(done: int, total: int | None) -> None:
        shown.start()
        shown.update(task, completed=done, total=total)

    def end() -> None:
        if shown.live.is_started:
            shown.stop()

    def on_log(line: str) -> None:
        end()
        _print_log(line)

    try:
        yield on_progress, on_log
    finally:
        end()


def _print_log(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
