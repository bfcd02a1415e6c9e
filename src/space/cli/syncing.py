"""Keeps a sandbox's synced directories current around a command, and while it runs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread

from space.client.http import Http
from space.client.sync import sandbox as syncing
from space.client.sync.report import SyncReport
from space.client.transport import finish
from space.model.errors import NotFound, SpaceError

_MIN_PAUSE_S = 1
_PAUSE_PER_SYNC = 5
"""So that a large directory takes at most a sixth of the time."""


def pause_after(began: float) -> float:
    return max(_MIN_PAUSE_S, _PAUSE_PER_SYNC * (time.monotonic() - began))


@contextmanager
def around_command(http: Http, sandbox_id: str) -> Iterator[None]:
    finish(syncing.sync_and_warn(http, sandbox_id))
    try:
        with _during_command(http, sandbox_id):
            yield
    finally:
        finish(syncing.sync_and_warn(http, sandbox_id))


@contextmanager
def until_deleted(http: Http, sandbox_id: str) -> Iterator[None]:
    """For `run`. However the command ends, the sandbox is deleted only once its changes are here."""
    try:
        with _during_command(http, sandbox_id):
            yield
    finally:
        try:
            with suppress(NotFound):
                finish(syncing.delete(http, sandbox_id))
        except BaseException as error:
            if not isinstance(error, Exception):
                syncing.warn(f"the last sync was interrupted; `space rm {sandbox_id}` finishes it")
            raise


@contextmanager
def _during_command(http: Http, sandbox_id: str) -> Iterator[None]:
    """It prints nothing meanwhile, since the command may have the terminal."""
    has_ended = Event()
    conflicts: list[SyncReport] = []

    def repeat() -> None:
        pause_s: float = _MIN_PAUSE_S
        while not has_ended.wait(pause_s):
            began = time.monotonic()
            with suppress(SpaceError):  # The sync after the command reports what still fails.
                for report in finish(syncing.sync(http, sandbox_id)):
                    if report.conflicts:
                        conflicts.append(
                            SyncReport(report.local_path, report.path, conflicts=report.conflicts)
                        )
            pause_s = pause_after(began)

    (thread := Thread(target=repeat, daemon=True)).start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
        for report in conflicts:
            syncing.warn_of(report)
