"""The runtimes that exist: Space's own, and those that other packages register."""

from importlib.metadata import entry_points

from space.installation import is_rootless
from space.model.errors import HostError
from space.worker.runtimes.firecracker import Firecracker
from space.worker.runtimes.gvisor import Gvisor
from space.worker.runtimes.gvisor.rootless import RootlessGvisor
from space.worker.runtimes.interface import Runtime
from space.worker.runtimes.qemu import Qemu

ENTRY_POINT_GROUP = "space.runtimes"


def known_runtimes() -> tuple[dict[str, type[Runtime]], dict[str, str]]:
    """Returns the runtimes, preferred first within an isolation class, and why any failed to load."""
    if is_rootless():
        return {Gvisor.name: RootlessGvisor}, dict.fromkeys((Firecracker.name, Qemu.name), "it needs root")
    known: dict[str, type[Runtime]] = {runtime.name: runtime for runtime in (Firecracker, Qemu, Gvisor)}
    broken = {}
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        if entry.name in known:
            raise HostError(f"{entry.value} is registered as {entry.name}, which is another runtime's name")
        try:
            runtime = entry.load()
            if not issubclass(runtime, Runtime) or runtime.name != entry.name.lower():
                raise TypeError(f"it must be a Runtime named {entry.name.lower()}")
            known[runtime.name] = runtime
        except Exception as error:  # noqa: BLE001 - Another package's fault must not cost the other runtimes.
            broken[entry.name.lower()] = f"cannot load {entry.value}: {error}"
    return known, broken


def registered() -> list[object]:
    """Returns a value that changes when another package's runtime is added, removed or upgraded."""
    entries = entry_points(group=ENTRY_POINT_GROUP)
    return [*sorted((entry.name, entry.value, entry.dist.version if entry.dist else "") for entry in entries)]
