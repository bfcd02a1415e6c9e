"""The operator's configuration of an MCP server. No tool's argument changes any of it."""

from collections.abc import Callable
from dataclasses import dataclass

from space.client.options import SandboxOptions


@dataclass(frozen=True)
class ServerConfig:
    template: str | None
    """None if the options name an image or a snapshot."""
    options: SandboxOptions
    sandbox_id: str | None
    """A sandbox to work in, which is never deleted. The two above then do not apply."""
    user: str | None
    keep: bool
    orphan_timeout_s: float
    timeout_s: float
    max_output_bytes: int
    max_image_bytes: int
    """The limit for all the images of one result."""
    max_forks: int
    max_checkpoints: int
    ensure_server: Callable[[], None]
    """Starts the local server if needed. It may block for minutes."""
    startup_wait_s: float = 25
    """How long a call waits for the first sandbox. Many clients give a call up after a minute."""
