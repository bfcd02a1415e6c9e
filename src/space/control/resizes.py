"""Changes a sandbox's vCPUs and memory. The request records them, and what is not applied at once waits for
the next start.
"""

from dataclasses import replace

from space.control.fleet import Fleet
from space.control.records.leases import OperationLease, Outcome
from space.control.records.operations import OperationArguments, OperationDetails
from space.control.records.sandboxes import SandboxRecord
from space.model.errors import FailedPrecondition, InvalidRequest
from space.model.lifecycle import State
from space.model.shape import ResourceRequest
from space.rpc.worker import calls


async def plan(fleet: Fleet, sandbox: SandboxRecord, sizes: ResourceRequest) -> OperationArguments:
    """Refuses a size that neither the sandbox's node nor the largest one could ever give."""
    if sizes.disk_mib not in (None, sandbox.disk_mib):
        raise InvalidRequest(
            f"a disk cannot be resized, and this one has {sandbox.disk_mib} MiB; "
            "save the sandbox as a template, and create a larger one from that",
            field="resources.disk_mib",
        )
    size = replace(sizes, disk_mib=None)
    if not size.encode():
        return OperationArguments()
    shape, refusal = size.applied_to(sandbox.spec.shape), None
    able = [node for node in fleet.reachable_nodes() if node.find_runtime(sandbox.runtime_info)]
    able.sort(key=lambda node: (node.name != sandbox.node, -node.record.capacity_mib))
    for node in able[:2]:
        environment = (node.find_runtime(sandbox.runtime_info) or sandbox.runtime_info).environment
        try:
            is_live = await node.worker.call(calls.CheckResize(sandbox.id, environment, shape))
        except FailedPrecondition as error:
            refusal = error
        else:
            return OperationArguments(size=size, is_live_resize=is_live and shape != sandbox.spec.shape)
    if refusal:
        raise refusal
    return OperationArguments(size=size)


async def apply(fleet: Fleet, lease: OperationLease) -> Outcome:
    """The outcome has a shape if the sandbox has a new machine."""
    arguments, present = lease.operation.arguments, lease.sandbox.spec.shape
    shape = arguments.size.applied_to(present) if arguments.size else present
    if shape == present or lease.from_state in (State.STOPPED, State.FAILED):
        return Outcome()
    why: str | None = f"the sandbox is {lease.from_state}"
    if lease.from_state == State.RUNNING:
        why = f"{lease.sandbox.runtime} cannot make this change to a running sandbox here"
        if arguments.is_live_resize:
            node = await fleet.get(lease.location.node)
            why = await node.worker.call(calls.Resize(lease.fencing_token, shape))
    if not why:
        return Outcome(shape=shape)
    return Outcome(OperationDetails(warning=f"the new size applies after a stop and a start, since {why}"))
