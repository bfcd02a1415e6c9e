"""What a build is asked to make."""

from collections.abc import Callable
from dataclasses import dataclass, field

from space.model.dockerfile import ImageConfig, Plan
from space.model.egress.policy import Policy
from space.model.shape import ResourceRequest


@dataclass(frozen=True)
class FromDockerfile:
    text: str
    context: str | None = None
    """An upload's digest."""
    args: dict[str, str] = field(default_factory=dict, repr=False)
    target: str | None = None
    platform: str = ""


@dataclass(frozen=True)
class FromSteps:
    """Steps that were written in another form than a Dockerfile. Their lines are numbered from 1."""

    base: str
    is_template: bool
    """If not, the base is an image."""
    plan: Callable[[ImageConfig], Plan]
    fresh_from: int | None = None
    """No step from this line on comes from the cache."""


@dataclass(frozen=True)
class FromImage:
    name: str


@dataclass(frozen=True)
class FromArchive:
    upload: str


@dataclass(frozen=True)
class FromSandbox:
    sandbox_id: str


@dataclass(frozen=True)
class BuildRequest:
    template: str
    """`NAME:TAG`."""
    source: FromDockerfile | FromSteps | FromImage | FromArchive | FromSandbox
    logins: dict[str, tuple[str, str]] = field(default_factory=dict, repr=False)
    """By registry. They are never stored."""
    secrets: dict[str, bytes] = field(default_factory=dict, repr=False)
    """For `RUN --mount=type=secret`, by id. They are never stored."""
    policy: Policy | None = None
    """For the build's own sandboxes. By default, they reach the package mirrors."""
    default_policy: Policy | None = None
    resources: ResourceRequest = field(default_factory=ResourceRequest)
    start: list[str] | None = None
    """By default the ENTRYPOINT and CMD. Empty: none."""
    ready_command: list[str] = field(default_factory=list)
    ready_port: int | None = None
    ready_timeout_s: float | None = None
    runtime: str | None = None
    uses_cache: bool = True
    may_replace: bool = True
    """Whether it may take its name from another template."""
    timeout_s: float = 3600
    more_tags: list[str] = field(default_factory=list)
    least_free_mib: int = 0
    """On the disk of the template's sandboxes."""
