"""Tasks that each have their own image, beside podman on the same."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from space.bench import usage
from space.bench.plan import Plan
from space.bench.registry import COMMAND, Layer
from space.bench.report import Row, Series
from space.bench.testbed import Testbed
from space.bench.timing import timed
from space.client import Sandbox
from space.linux import commands, files
from space.model.errors import HostError
from space.model.limits import MIB
from space.worker.storage.local_store import LocalStore

_BASES = 3
_AT_ONCE = 8
_TASKS_PART = 20
"""A base is this many times as large as a task's own layer."""
_SAMPLE_EVERY_S = 2


async def measure(testbed: Testbed, plan: Plan) -> list[Row]:
    """Each measure has bases of its own, so that it starts with nothing cached."""
    few = max(plan.tasks // 10, 1)
    bases = testbed.registry.add_bases(
        testbed.root, plan.image_base_mib * MIB, 2 * _BASES + plan.slow_samples
    )
    size_bytes = plan.image_base_mib * MIB // _TASKS_PART
    second = _second_images(testbed, bases[2 * _BASES :], size_bytes)
    small = _tasks(testbed, bases[:_BASES], few, size_bytes)
    large = _tasks(testbed, bases[_BASES : 2 * _BASES], plan.tasks, size_bytes)
    growth = [
        Row(
            f"{of_many.key}_to_{few}",
            of_many.title,
            of_many.space,
            of_few.space,
            f"{few} of them",
            max_ratio=round(plan.tasks / few, 2),
        )
        for of_few, of_many in zip(small, large, strict=True)
    ]
    return [*second, *small[:2], *large[:2], growth[0], growth[2]]


def _second_images(testbed: Testbed, bases: list[Layer], size_bytes: int) -> list[Row]:
    """Measures two images on each base. The very first also pays for the server's first build."""
    title, first = "A second image on the same base, to its first output", "the first image"
    took = Row("second_image", title, baseline_name=first, max_ratio=0.4)
    disk = Row("second_image_disk", f"{title}: disk", Series("MB"), Series("MB"), first, under=60)
    for number, base in enumerate(bases):
        # Both sandboxes stay, so that deleting the first gives no disk back to the second's account.
        with ExitStack() as running:
            for tag, times, sizes in (("a", took.baseline, disk.baseline), ("b", took.space, disk.space)):
                image = testbed.registry.add_image(f"pair-{number}{tag}", base, size_bytes)
                before_mb = _space_disk_mb(testbed)
                with timed(times):
                    _require_name(image, running.enter_context(_create(testbed, image)).run(COMMAND).stdout)
                sizes.samples.append(_space_disk_mb(testbed) - before_mb)
    return [took, disk]


def _tasks(testbed: Testbed, bases: list[Layer], count: int, size_bytes: int) -> tuple[Row, Row, Row]:
    """Returns the time, the disk that the images take afterwards, and Space's peak memory."""
    key, title = f"{count}_tasks", f"Tasks, each on its own image: {count}"
    took = Row(key, title, Series("s"), Series("s"), "podman", max_ratio=1.5)
    disk = Row(f"{key}_disk", f"{title}: disk", Series("MB"), Series("MB"), "podman")
    images = [
        testbed.registry.add_image(f"{n}-of-{count}", bases[n % _BASES], size_bytes) for n in range(count)
    ]
    held_mib = []

    def in_sandbox(image: str) -> str:
        with _create(testbed, image) as sandbox:
            return sandbox.run(COMMAND).stdout

    def sample() -> None:
        held_mib.append(usage.memory_mib(usage.pids_of(testbed.installation)))

    before_mb = _space_disk_mb(testbed)
    took.space.samples.append(_run_all(in_sandbox, images, sample))
    disk.space.samples.append(_space_disk_mb(testbed) - before_mb)
    with testbed.podman() as podman:
        took.note = disk.note = podman.problem()
        if not took.note:
            in_container = partial(podman.output_of_image, argv=COMMAND)
            before_mb = _disk_mb(podman.images_dir)
            try:
                took.baseline.samples.append(_run_all(in_container, images, lambda: None))
                disk.baseline.samples.append(_disk_mb(podman.images_dir) - before_mb)
            except HostError as error:
                took.note = disk.note = " ".join(error.message.split())
    return took, disk, Row(f"{key}_memory", f"{title}: peak memory", Series("MiB", [max(held_mib)]))


def _run_all(output_of: Callable[[str], str], images: list[str], sample: Callable[[], None]) -> float:
    """Returns how many seconds it took."""

    def run(image: str) -> float:
        _require_name(image, output_of(image))
        return time.perf_counter()

    started, threads = time.perf_counter(), ThreadPoolExecutor(_AT_ONCE)
    try:
        runs = [threads.submit(run, image) for image in images]
        sample()
        while wait(runs, _SAMPLE_EVERY_S).not_done:
            sample()
    finally:
        threads.shutdown(cancel_futures=True)
    return max(each.result() for each in runs) - started


def _create(testbed: Testbed, image: str) -> Sandbox:
    return testbed.client.create(image=image, on_build_log=lambda _: None)


def _require_name(image: str, output: str) -> None:
    if output != image:
        raise HostError(f"a task on {image} did not read that image's file")


def _space_disk_mb(testbed: Testbed) -> float:
    LocalStore(testbed.installation).give_back()
    return _disk_mb(testbed.installation.data_dir)


def _disk_mb(directory: Path) -> float:
    """Counts a mounted store as its image file. It syncs first, so that no run pays for another's writes."""
    directory.mkdir(exist_ok=True)
    files.sync_tree(directory)
    # du fails if a file goes meanwhile, and still gives the total.
    argv = ["sh", "-c", 'du --summarize --one-file-system --block-size=1 "$0" || true', str(directory)]
    return int(commands.run(argv, timeout_s=600).split()[0]) / 1e6
