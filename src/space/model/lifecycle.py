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
    during: State
    target: State


TRANSITIONS = {
    OperationKind.CREATE: Transition(during=State.CREATING, target=State.RUNNING),
    OperationKind.DELETE: Transition(during=State.DELETING, target=State.DELETED),
}
