"""Errors that cross process boundaries. Each class is one `code` of the API."""

from typing import Any, ClassVar, Self

NO_ROOM = "no_room"
"""The `reason` of a start that has waited for room as long as it may."""
STOPPING = "stopping"
"""The `reason` of a start that a worker refuses because its host is being shut down."""
QUEUED = "queued"
"""The `reason` of a call to a sandbox whose wake or start is still in the queue."""
NOT_SAVED = "not_in_saved_history"
"""The `reason` of a request for a command that a paused or suspended sandbox has not saved."""
WAITING_FOR_ROOM = "waiting for room: "
"""How the message of an operation in the queue, and of its sandbox's condition, begins."""


class SpaceError(Exception):
    """Anything that Space reports on purpose. Its message never holds a secret."""

    code: ClassVar[str] = "internal"
    status: ClassVar[int] = 500
    retryable: ClassVar[bool] = True

    def __init__(self, message: str, /, **details: str) -> None:
        super().__init__(message)
        self.message = message
        self.details = details

    def to_json(self) -> dict[str, Any]:
        return {
            "code": self.code,
            "message": self.message,
            "retryable": self.retryable,
            "details": [{"key": key, "value": value} for key, value in self.details.items()],
        }

    @staticmethod
    def from_json(body: dict[str, Any]) -> "SpaceError":
        kind = next((kind for kind in SpaceError.__subclasses__() if kind.code == body["code"]), SpaceError)
        return kind(body["message"], **{item["key"]: item["value"] for item in body.get("details", ())})


class InvalidRequest(SpaceError):
    code, status, retryable = "invalid_request", 400, False


class Unauthorized(SpaceError):
    code, status, retryable = "unauthorized", 401, False


class Forbidden(SpaceError):
    code, status, retryable = "forbidden", 403, False


class NotFound(SpaceError):
    code, status, retryable = "not_found", 404, False


class Conflict(SpaceError):
    code, status, retryable = "conflict", 409, False


class IdempotencyConflict(SpaceError):
    code, status, retryable = "idempotency_conflict", 409, False


class FailedPrecondition(SpaceError):
    code, status, retryable = "failed_precondition", 412, False


class RateLimited(SpaceError):
    code, status = "rate_limited", 429


class QuotaExceeded(SpaceError):
    code, status, retryable = "quota_exceeded", 429, False


class CapacityUnavailable(SpaceError):
    code, status = "capacity_unavailable", 503


class ServiceUnavailable(SpaceError):
    code, status = "service_unavailable", 503


class NotReady(SpaceError):
    code, status = "not_ready", 503


class GuestError(SpaceError):
    """The guest fell silent, hung up or broke the protocol."""

    code, status = "upstream_error", 503


class OperationFailed(SpaceError):
    code, status, retryable = "operation_failed", 500, False


class KeyMissing(OperationFailed):
    """The keyring lacks the key that stored data was encrypted under."""

    @classmethod
    def of(cls, what: str, key_id: str) -> Self:
        return cls._with_advice(
            f"{what} is encrypted under key {key_id}, which is not in the server's keyring"
        )

    @classmethod
    def wrong(cls, what: str, key_id: str) -> Self:
        return cls._with_advice(f"{what} does not open with key {key_id}, so one of the two has been altered")

    @classmethod
    def _with_advice(cls, problem: str) -> Self:
        return cls(f"{problem}; restore keys/secrets.json from a backup", reason="key_missing")


class HostError(SpaceError):
    """The machine that Space runs on lacks something, or a tool on it failed."""

    code, status, retryable = "host_error", 500, False

    @property
    def hint(self) -> str:
        return self.details.get("hint", "")
