"""What a sync did."""

from dataclasses import dataclass, field


@dataclass
class SyncReport:
    local_path: str
    path: str
    uploaded: int = 0
    downloaded: int = 0
    """The files, links and directories that were written or removed on that side."""
    conflicts: dict[str, str] = field(default_factory=dict)
    """For each path that both sides had changed, the path that now has the sandbox's version."""
    not_uploaded: dict[str, str] = field(default_factory=dict)
    not_downloaded: dict[str, str] = field(default_factory=dict)
    """The reason for each path that is still different."""
