"""Roles and quotas. docs/administration.md explains them."""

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


class Role(StrEnum):
    READ_ONLY = "read-only"
    MEMBER = "member"
    ADMIN = "admin"

    def covers(self, other: "Role") -> bool:
        order = list(Role)
        return order.index(self) >= order.index(other)


class Quota(StrEnum):
    SANDBOXES = "sandboxes"
    VCPU = "vcpu"
    MEMORY = "memory_mib"
    STORAGE = "storage_mib"


class RateLimit:
    """A token bucket that holds two seconds' worth."""

    def __init__(self) -> None:
        self._spent = 0.0
        self._at_s = 0.0

    def take(self, per_second: int, now_s: float) -> float:
        """Returns 0 if the request may go ahead, or else the seconds until one may."""
        burst = 2 * per_second
        self._spent = max(0.0, min(self._spent, burst) - (now_s - self._at_s) * per_second)
        self._at_s = now_s
        if (excess := self._spent + 1 - burst) > 0:
            return excess / per_second
        self._spent += 1
        return 0
