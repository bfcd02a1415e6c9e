"""Syncs one directory. Whatever ends a sync early, the next one goes on, and neither loses a change."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing

from space.client.sync.plan import make_plan, record
from space.client.sync.records import SyncedDirectory
from space.client.sync.remote import RemoteDirectory
from space.client.sync.report import SyncReport
from space.guest.sync import copies, directory, states
from space.guest.sync.copies import Copy
from space.guest.sync.states import ABSENT, UNREADABLE, States
from space.model.errors import FailedPrecondition, GuestError, InvalidRequest
from space.model.limits import DEFAULT_MAX_DOWNLOAD_BYTES
from space.model.text import printable

_MAX_PASSES = 4


class Sync:
    def __init__(self, synced: SyncedDirectory, remote: RemoteDirectory, *, is_thorough: bool) -> None:
        self._synced = synced
        self._remote = remote
        self._is_thorough = is_thorough
        self._report = SyncReport(synced.local_path, synced.path)
        self._room_bytes = DEFAULT_MAX_DOWNLOAD_BYTES
        self._needs_pass = True

    async def run(self) -> SyncReport:
        shown = printable(self._synced.local_path)
        try:
            with directory.opened(self._synced.local_path) as top:
                for _ in range(_MAX_PASSES):
                    if self._needs_pass:
                        await self._pass(top)
        except OSError as error:
            raise FailedPrecondition(f"cannot sync {shown}: {error.strerror}") from None
        except states.TooManyEntries as error:
            raise InvalidRequest(f"cannot sync {shown}: {error}") from None
        except copies.DamagedStream as error:
            raise GuestError(f"the sandbox's stream of files is damaged: {error}") from None
        except copies.TooLarge:
            raise GuestError(f"one sync writes at most {DEFAULT_MAX_DOWNLOAD_BYTES >> 30} GiB here") from None
        return self._report

    async def _pass(self, top: directory.Directory) -> None:
        synced, report = self._synced, self._report
        self._needs_pass = False
        count, remote = await self._remote.scan(begins=not synced.has_begun, is_thorough=self._is_thorough)
        synced.has_begun = True
        local, synced.digests = states.scan(top, synced.digests)
        inode = os.stat(top.prefix if top.fd is None else top.fd).st_ino  # noqa: PTH116
        if count < synced.count or inode != synced.inode:
            # One side is not what was last synced, so what it lacks was not deleted.
            synced.agreed, synced.inode = {}, inode
        if os.name == "nt":
            _add_executable_bits(local, synced.agreed)
        plan = make_plan(local, remote, synced.agreed, is_read_only=synced.is_read_only)
        report.not_uploaded = _unreadable(local)
        report.not_downloaded = dict.fromkeys(plan.blocked, "it cannot be read or replaced here")
        report.not_downloaded |= {} if synced.is_read_only else _unreadable(remote)
        # These may be the downloads of a sync that ended before its flush.
        matched = [
            Copy(path, state[:1], state) for path, state in plan.agreed.items() - synced.agreed.items()
        ]
        for batch in _batches(plan.downloads):
            await self._download(top, batch, plan.agreed)
        if plan.downloads or matched:
            # Before they count as agreed, or a file that a power cut loses here would be deleted there too.
            copies.flush(top, [*plan.downloads, *matched])
        for batch in _batches(plan.uploads):
            await self._upload(top, batch, plan.agreed)
        if plan.agreed != synced.agreed or count < synced.count:
            await self._remote.commit(new_count := max(count, synced.count) + 1)
            synced.agreed, synced.count = plan.agreed, new_count

    async def _download(self, top: directory.Directory, batch: list[Copy], agreed: States) -> None:
        with closing(copies.Receiver(top, batch, _owner_of(top), self._room_bytes)) as receiver:
            await self._remote.send(batch, receiver.feed)
            receiver.finish()
        self._room_bytes -= receiver.received_bytes
        self._report.downloaded += len(receiver.applied)
        for index, state in receiver.applied.items():
            record(agreed, batch[index].path, state)
        for index, number in receiver.failed.items():
            self._note_failure(self._report.not_downloaded, batch[index], number)

    async def _upload(self, top: directory.Directory, batch: list[Copy], agreed: States) -> None:
        failed = await self._remote.receive(batch, sender := copies.Sender(top, batch))
        for index, copy in enumerate(batch):
            if index in failed or index not in sender.sent:
                # A version that could not be moved aside is still only in the sandbox.
                problems = self._report.not_downloaded if copy.moved_to else self._report.not_uploaded
                self._note_failure(problems, copy, failed.get(index, copies.CHANGED))
            elif copy.moved_to:
                moved_to = copy.path.removesuffix(copy.path.rpartition("/")[2]) + copy.moved_to
                self._report.conflicts[copy.path] = moved_to
                self._report.not_downloaded[moved_to] = "it keeps changing"  # Unless another pass follows.
                self._needs_pass = True
            else:
                self._report.uploaded += 1
                record(agreed, copy.path, sender.sent[index])

    def _note_failure(self, problems: dict[str, str], copy: Copy, number: int) -> None:
        is_changing = number == copies.CHANGED
        self._needs_pass |= is_changing
        if copy.kind != ABSENT or copy.moved_to or not is_changing:
            problems[copy.path] = (
                "it keeps changing, or its name is taken" if is_changing else os.strerror(number)
            )


def _owner_of(top: directory.Directory) -> tuple[int, int] | None:
    """Under sudo, new files still belong to the directory's owner."""
    if sys.platform == "win32" or top.fd is None or os.geteuid() != 0:
        return None
    return (status := os.fstat(top.fd)).st_uid, status.st_gid


def _add_executable_bits(local: States, agreed: States) -> None:
    """Windows has none, so a file keeps the one that it has in the sandbox."""
    for path, state in local.items():
        if states.is_file(state) and states.is_file(before := agreed.get(path, ABSENT)):
            local[path] = before[0] + state[1:]


def _unreadable(side: States) -> dict[str, str]:
    return {path: state[1:] for path, state in side.items() if state.startswith(UNREADABLE)}


def _batches(listed: list[Copy]) -> Iterator[list[Copy]]:
    batch: list[Copy] = []
    size_bytes = 0
    for copy in listed:
        batch.append(copy)
        size_bytes += len(copies.line(copy))
        if len(batch) == copies.MAX_COPIES or size_bytes > copies.MAX_LIST_BYTES // 2:
            yield batch
            batch, size_bytes = [], 0
    if batch:
        yield batch
