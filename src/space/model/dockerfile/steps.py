"""The steps that a stage of a Dockerfile becomes. A step's `text` is for logs: it may be cut short."""

from dataclasses import dataclass, field

Origin = int | str | None
"""Where files come from: an earlier stage, an image, or None for the build context."""


@dataclass(frozen=True)
class ImageConfig:
    """What an image carries besides files."""

    user: str = "root"
    cwd: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    shell: list[str] = field(default_factory=lambda: ["/bin/sh", "-c"])
    entrypoint: list[str] = field(default_factory=list)  # In exec form, as is `cmd`.
    cmd: list[str] = field(default_factory=list)
    onbuild: list[str] = field(default_factory=list)  # Instructions for a stage that is built on it.


@dataclass(frozen=True)
class InlineFile:
    """A here-document, as the only file of an origin."""

    name: str
    text: str
    mode: int = 0o644


@dataclass(frozen=True)
class Download:
    """What a URL gives, as the only file of an origin."""

    url: str = field(repr=False)
    name: str
    sha256: str


@dataclass(frozen=True)
class GitCheckout:
    url: str = field(repr=False)
    ref: str
    directory: str
    commit_prefix: str
    keeps_git_directory: bool
    has_submodules: bool


@dataclass(frozen=True)
class BindMount:
    target: str
    origin: Origin | InlineFile
    source: str  # Relative to the top of the origin, which is ".".
    is_read_only: bool


@dataclass(frozen=True)
class CacheMount:
    target: str
    id: str
    is_read_only: bool
    # The rest say what a new cache is like.
    origin: Origin  # None: it starts empty.
    source: str
    mode: int
    uid: int
    gid: int


@dataclass(frozen=True)
class TmpfsMount:
    target: str
    size_bytes: int  # 0: the kernel's default.
    is_read_only: bool


@dataclass(frozen=True)
class SecretMount:
    target: str | None
    id: str
    variable: str | None
    is_required: bool
    mode: int
    uid: int
    gid: int


Mount = BindMount | CacheMount | TmpfsMount | SecretMount


@dataclass(frozen=True)
class RunStep:
    line: int
    text: str
    argv: list[str]
    env: dict[str, str]  # ENV, and the ARGs in scope.
    cwd: str
    user: str
    mounts: list[Mount] = field(default_factory=list)
    has_network: bool = True
    proxy_env: dict[str, str] = field(default_factory=dict, repr=False)  # No part of the cache's key.


@dataclass(frozen=True)
class CopyStep:
    line: int
    text: str
    sources: list[str]  # Patterns, relative to the top of the origin, which is ".".
    destination: str  # Absolute. Ends with "/" if it was given as a directory.
    origin: Origin | InlineFile | Download | GitCheckout
    owner: str | None
    mode: int | str | None  # Octal, or as chmod's symbols.
    unpack: bool
    context: str | None = None  # An upload of its own, in place of the build's.
    excludes: list[str] = field(default_factory=list)
    keeps_parents: bool = False  # Those after "/./", if a source has that.
    is_layer: bool = False  # `--link`: it replaces what is in its way, and follows no symbolic link.


@dataclass(frozen=True)
class MakeDirectoryStep:
    line: int
    text: str
    path: str
    user: str


Step = RunStep | CopyStep | MakeDirectoryStep


@dataclass(frozen=True)
class Plan:
    steps: list[Step]
    config: ImageConfig
    notes: list[str]
    args: dict[str, str] = field(default_factory=dict, repr=False)  # For the stages that are built on it.

    @property
    def origins(self) -> list[int | str]:
        """The stages and images that its steps take files from."""
        mounts = [mount for step in self.steps if isinstance(step, RunStep) for mount in step.mounts]
        takers = (
            each for each in [*self.steps, *mounts] if isinstance(each, CopyStep | BindMount | CacheMount)
        )
        return [each.origin for each in takers if isinstance(each.origin, int | str)]
