"""States of sandboxes and operations, and the legal moves between them."""

from dataclasses import dataclass
from enum import StrEnum


class State(StrEnum):
    CREATING = "creating"
    RUNNING = "running"
    FAILED = "failed"
    DELETING = "deleting"
    DELETED = "deleted"


class OperationKind(StrEnum):
    CREATE = "create_sandbox"
    UPDATE = "update_sandbox"
    DELETE = "delete_sandbox"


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
    """None: the sandbox stays as it is."""

    during: State | None
    target: State | None


TRANSITIONS = {
    OperationKind.CREATE: Transition(during=State.CREATING, target=State.RUNNING),
    OperationKind.UPDATE: Transition(during=None, target=None),
    OperationKind.DELETE: Transition(during=State.DELETING, target=State.DELETED),
}
