"""Measures the lifecycle, on a sandbox that has filled a quarter of its memory with random bytes."""

from space.bench.plan import Plan
from space.bench.report import Row, Series
from space.bench.testbed import Testbed
from space.bench.timing import timed
from space.client import Sandbox
from space.worker.storage.local_store import LocalStore

_CHANGED_BYTES = 10_000_000


async def measure(testbed: Testbed, plan: Plan) -> list[Row]:
    rows = []
    for memory_mib in plan.memory_mib:
        rows += await _Lifecycle(testbed, memory_mib).measure(plan.slow_samples)
    return rows


class _Lifecycle:
    def __init__(self, testbed: Testbed, memory_mib: int) -> None:
        self._client = testbed.client
        self._bare = testbed.bare
        self._objects = testbed.installation.objects_dir
        self._cache = LocalStore(testbed.installation).snapshots_dir
        self._memory_mib = memory_mib

    async def measure(self, samples: int) -> list[Row]:
        with self._client.create(memory_mib=self._memory_mib) as sandbox:
            sandbox.run(f"head -c {self._memory_mib // 4}M /dev/urandom >/dev/shm/data").check()
            sandbox.suspend()  # The first also stores the template and the environment.
            sandbox.wake()
            return [
                *self._pause(sandbox, samples),
                *await self._suspend(sandbox, samples),
                *self._fork(sandbox, samples),
                await self._rollback(sandbox, samples),
            ]

    def _row(self, name: str, unit: str = "ms") -> Row:
        key = f"{name}_at_{self._memory_mib}_MiB"
        return Row(key, key[0].upper() + key[1:].replace("_", " "), Series(unit))

    def _pause(self, sandbox: Sandbox, samples: int) -> list[Row]:
        pause, resume = self._row("pause"), self._row("wake_from_pause")
        for _ in range(samples):
            with timed(pause.space):
                sandbox.pause()
            with timed(resume.space):
                sandbox.wake()
        return [pause, resume]

    async def _suspend(self, sandbox: Sandbox, samples: int) -> list[Row]:
        suspend, wake, stored = self._row("suspend"), self._row("wake"), self._row("stored_after_10_MB", "MB")
        wake.baseline_name, wake.max_ratio, stored.under = "bare restore", 1.25, 30
        for number in range(samples):
            sandbox.run(f"head -c {_CHANGED_BYTES} /dev/urandom >/root/changed-{number}").check()
            before = set(self._objects.rglob("*"))
            with timed(suspend.space):
                sandbox.suspend()
            added = set(self._objects.rglob("*")) - before
            stored.space.samples.append(sum(path.stat().st_size for path in added if path.is_file()) / 1e6)
            snapshot_id = sandbox.snapshots()[0].id
            # Whichever goes first reads any page that is not in the cache.
            if number % 2:
                await self._restore_bare(snapshot_id, wake.baseline)
            with timed(wake.space):
                sandbox.wake()
            if not number % 2:
                await self._restore_beside(sandbox, snapshot_id, wake.baseline)
        return [suspend, wake, stored]

    def _fork(self, sandbox: Sandbox, samples: int) -> list[Row]:
        one, ten = self._row("fork_of_1"), self._row("fork_of_10")
        ten.baseline, ten.baseline_name, ten.max_ratio = one.space, "a fork of 1", 5
        for _ in range(samples):
            for row, count in ((one, 1), (ten, 10)):
                with timed(row.space):
                    sandbox.fork(count, metadata={"bench": "fork"})
                self._client.delete_many(metadata={"bench": "fork"})
        return [one, ten]

    async def _rollback(self, sandbox: Sandbox, samples: int) -> Row:
        row, snapshot = self._row("rollback"), sandbox.checkpoint()
        row.baseline_name = "bare restore"
        for _ in range(samples):
            with timed(row.space):
                sandbox.rollback(snapshot)
            await self._restore_beside(sandbox, snapshot.id, row.baseline)
        self._client.delete_snapshot(snapshot)
        return row

    async def _restore_beside(self, sandbox: Sandbox, snapshot_id: str, series: Series) -> None:
        sandbox.pause()  # Or only the baseline would share the cores with it.
        await self._restore_bare(snapshot_id, series)
        sandbox.wake()

    async def _restore_bare(self, snapshot_id: str, series: Series) -> None:
        async with self._bare.prepared(snapshot=self._cache / snapshot_id) as (_, start):
            with timed(series):
                await start()
