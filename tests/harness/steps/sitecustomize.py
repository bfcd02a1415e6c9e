"""On a service's PYTHONPATH, makes it stop at each step of an operation until the test lets it go on."""

import functools
import inspect
import pkgutil
import socket
import sys
from contextlib import suppress
from pathlib import Path

_CALLS = ("Start", "Pause", "Resume", "CaptureSnapshot", "StoreSnapshot", "RestoreSnapshot", "RemoveSandbox")
_CALLS += ("StartFromDisk", "CaptureDisk", "Resize")
_HANDLERS = ("start", "pause", "resume", "capture", "store", "restore")
_HANDLERS += ("start_from_disk", "capture_disk", "resize")
# Before each, and with a ! after it too.
STEPS = {
    "space.api": [
        *(f"space.rpc.worker.calls:{name}.encode" for name in _CALLS),
        "space.control.egress.gateway:Gateway.grant",
        "space.control.egress.gateway:Gateway.drop",
        "space.control.db.leases:claim",
        "space.control.db.leases:finish!",
        "space.control.db.snapshots:mark_ready",
    ],
    "space.worker": [
        *(f"space.worker.sandboxes.lifecycle:LifecycleSteps.{name}!" for name in _HANDLERS),
        *(
            f"space.worker.runtimes.gvisor:Gvisor.{name}"
            for name in ("pause", "resume", "capture", "restore")
        ),
        "space.rpc.agent.client:AgentClient.freeze",
        "space.rpc.agent.client:AgentClient.resume",
        "space.storage.garbage:wait_for_sweeps",
        "space.storage.objects:_Directory.sync",
        "space.worker.node.machine_manager:MachineManager.destroy!",
        "space.worker.sandboxes.registry:SandboxRegistry.install",
        "space.worker.storage.snapshots:seal",
    ],
}


def reach(step):
    with suppress(OSError), socket.socket(socket.AF_UNIX) as test:
        test.connect(f"\0{Path(__file__).parent}")
        test.sendall(f"{service.removeprefix('space.')} {step}".encode())
        test.recv(1)


def stepping(function, name, also_after):
    @functools.wraps(function)
    async def awaited(*arguments, **options):
        reach(name)
        result = await function(*arguments, **options)
        if also_after:
            reach(f"{name} done")
        return result

    @functools.wraps(function)
    def called(*arguments, **options):
        reach(name)
        return function(*arguments, **options)

    return awaited if inspect.iscoroutinefunction(function) else called


service = next((word for word in sys.orig_argv if word in STEPS), "")
for step in STEPS.get(service, ()):
    module, _, name = step.removesuffix("!").partition(":")
    owner, _, attribute = name.rpartition(".")
    holder = pkgutil.resolve_name(f"{module}:{owner}")
    setattr(holder, attribute, stepping(getattr(holder, attribute), name, step.endswith("!")))
