"""States of sandboxes and operations, and the legal transitions. docs/sandboxes.md explains them."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from space.model.errors import Conflict


class State(StrEnum):
    CREATING = "creating"
    STARTING = "starting"
    RUNNING = "running"
    PAUSING = "pausing"
    PAUSED = "paused"
    RESUMING = "resuming"
    SUSPENDING = "suspending"
    SUSPENDED = "suspended"
    RESTORING = "restoring"
    STOPPING = "stopping"
    STOPPED = "stopped"
    FAILED = "failed"
    DELETING = "deleting"
    DELETED = "deleted"


STARTING_STATES = (State.CREATING, State.STARTING, State.RESUMING, State.RESTORING)
DORMANT = (State.PAUSING, State.PAUSED, State.SUSPENDING, State.SUSPENDED)
WITHOUT_MACHINE = (State.SUSPENDED, State.STOPPED, State.FAILED, State.DELETED)


class OperationKind(StrEnum):
    CREATE = "create_sandbox"
    UPDATE = "update_sandbox"
    PAUSE = "pause_sandbox"
    SUSPEND = "suspend_sandbox"
    WAKE = "wake_sandbox"
    STOP = "stop_sandbox"
    START = "start_sandbox"
    CHECKPOINT = "checkpoint_sandbox"
    FORK = "fork_sandbox"
    ROLLBACK = "rollback_sandbox"
    DELETE = "delete_sandbox"

    @property
    def verb(self) -> str:
        return self.removesuffix("_sandbox")


class OperationState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"

    @property
    def is_final(self) -> bool:
        return self in (OperationState.SUCCEEDED, OperationState.FAILED)


@dataclass(frozen=True)
class Transition:
    during: Mapping[State, State]
    """For each state that it may begin in, the state meanwhile."""
    target: State | None
    """None: the sandbox stays as it is. One that is there already is left alone, except by a rollback."""


def _unchanged(*states: State) -> dict[State, State]:
    return {state: state for state in states}


_S = State
_INTACT = (_S.RUNNING, _S.PAUSED, _S.SUSPENDED)
_ENDED = (_S.STOPPED, _S.FAILED)

TRANSITIONS = {
    OperationKind.CREATE: Transition(_unchanged(_S.CREATING), _S.RUNNING),
    OperationKind.UPDATE: Transition(_unchanged(*_INTACT, *_ENDED), None),
    OperationKind.PAUSE: Transition({_S.RUNNING: _S.PAUSING, _S.PAUSED: _S.PAUSED}, _S.PAUSED),
    OperationKind.SUSPEND: Transition(
        dict.fromkeys(_INTACT, _S.SUSPENDING) | _unchanged(_S.SUSPENDED), _S.SUSPENDED
    ),
    OperationKind.WAKE: Transition(
        {_S.PAUSED: _S.RESUMING, _S.SUSPENDED: _S.RESTORING, _S.RUNNING: _S.RUNNING}, _S.RUNNING
    ),
    OperationKind.STOP: Transition(
        dict.fromkeys((_S.RUNNING, _S.PAUSED), _S.STOPPING) | _unchanged(_S.SUSPENDED, _S.STOPPED), _S.STOPPED
    ),
    OperationKind.START: Transition(
        dict.fromkeys((_S.SUSPENDED, *_ENDED), _S.STARTING) | _unchanged(_S.RUNNING), _S.RUNNING
    ),
    OperationKind.CHECKPOINT: Transition(_unchanged(*_INTACT), None),
    OperationKind.FORK: Transition(_unchanged(*_INTACT), None),
    OperationKind.ROLLBACK: Transition(dict.fromkeys((*_INTACT, *_ENDED), _S.RESTORING), _S.RUNNING),
    OperationKind.DELETE: Transition(dict.fromkeys(State, _S.DELETING) | _unchanged(_S.DELETED), _S.DELETED),
}


def check(kind: OperationKind, state: str, sandbox_id: str) -> None:
    if state not in TRANSITIONS[kind].during:
        raise conflict(
            f"cannot {kind.verb} a sandbox that is {state}", "illegal_transition", state, sandbox_id
        )


def files_only_warning(why: str) -> str:
    return f"the files were saved, and not the processes: {why}"


def conflict(message: str, reason: str, state: str, sandbox_id: str) -> Conflict:
    """Builds a Conflict that names the request that would make the sandbox run, if there is one."""
    action = "wake" if state in DORMANT else "start" if state in (_S.STOPPING, _S.STOPPED) else None
    if not action:
        return Conflict(message, reason=reason, state=str(state))
    wake = f"POST /v1/sandboxes/{sandbox_id}:{action}"
    return Conflict(f"{message}; {action} it first", reason=reason, state=str(state), wake=wake)
