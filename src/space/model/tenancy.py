"""Roles and quotas. docs/administration.md explains them."""

from dataclasses import dataclass
from enum import StrEnum

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$"
"""Of an organization, a project, a key or an egress profile. Letter case does not count."""

DEFAULT = "default"
LOCAL_KEY = "local"
"""In the default organization and project, the key of the installation's own file."""

# --- Administration
# An organization may also have [quotas](administration.md).

MAX_ORGANIZATIONS = 100_000
"""Organizations."""
MAX_PROJECTS = 1000
"""An organization's projects."""
MAX_KEYS = 10_000
"""An organization's API keys."""
MAX_SIGN_INS = 100
"""A key's console sign-ins. Those that expire soonest are dropped first."""
MAX_POOLS = 256
"""Pools set through the API."""
MAX_STORED_PROFILES = 1000
"""Egress profiles set through the API."""
MAX_UNWRITTEN_AUDIT_EVENTS = 100_000
"""Unwritten audit log entries, per API server. Beyond it, audited requests are rejected."""
MAX_AUDIT_SEARCH_BYTES = 256
"""The text of a search in the audit log."""
MAX_SEARCHED_AUDIT_EVENTS = 50_000
"""Audit log entries that one filtered request looks through. Its cursor goes on from there."""


class Role(StrEnum):
    READ_ONLY = "read-only"
    MEMBER = "member"
    ADMIN = "admin"

    def covers(self, other: "Role") -> bool:
        order = list(Role)
        return order.index(self) >= order.index(other)


class AuditOutcome(StrEnum):
    SUCCEEDED = "succeeded"
    FORBIDDEN = "forbidden"
    FAILED = "failed"


class Quota(StrEnum):
    SANDBOXES = "sandboxes"
    VCPU = "vcpu"
    MEMORY = "memory_mib"
    STORAGE = "storage_mib"


@dataclass(frozen=True)
class Spending:
    cost_s: float
    age_s: float
    """How long ago the first of these requests came."""


class RateLimit:
    """A leaky bucket that holds two seconds' worth. A request adds `1 / per_second` s to its backlog."""

    BURST_S = 2

    def __init__(self) -> None:
        self._backlog_s = 0.0
        self._at_s = 0.0
        self._unreported_s = 0.0
        self._unreported_since_s = 0.0

    def take(self, per_second: int, now_s: float) -> float:
        """Returns 0 if the request may go ahead, or else the seconds until one may."""
        self._leak(now_s)
        if (excess_s := round(self._backlog_s + 1 / per_second - self.BURST_S, 9)) > 0:
            return excess_s
        if not self._unreported_s:
            self._unreported_since_s = now_s
        self._backlog_s += 1 / per_second
        self._unreported_s += 1 / per_second
        return 0

    def report(self, now_s: float) -> Spending:
        """Returns what was taken since the last report."""
        cost_s, self._unreported_s = self._unreported_s, 0
        return Spending(cost_s, now_s - self._unreported_since_s)

    def learn(self, backlog_s: float, now_s: float) -> None:
        """Takes on the backlog of all API servers' reports. What exceeds the burst delays later requests."""
        self._leak(now_s)
        self._backlog_s = max(self._backlog_s, backlog_s + self._unreported_s)

    def _leak(self, now_s: float) -> None:
        self._backlog_s, self._at_s = max(0.0, self._backlog_s - (now_s - self._at_s)), now_s
