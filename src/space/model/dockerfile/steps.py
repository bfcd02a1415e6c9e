"""What a stage of a Dockerfile comes to. A step's `text` is for logs: it may be cut short."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Config:
    """What an image carries besides files."""

    user: str = "root"
    cwd: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    shell: list[str] = field(default_factory=lambda: ["/bin/sh", "-c"])
    entrypoint: list[str] = field(default_factory=list)  # In exec form, as is `cmd`.
    cmd: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Run:
    line: int
    text: str
    argv: list[str]
    env: dict[str, str]  # The ARGs in scope, overlaid by ENV.
    cwd: str
    user: str


@dataclass(frozen=True)
class Copy:
    line: int
    text: str
    sources: list[str]  # Patterns, relative to the top of the origin, which is ".".
    destination: str  # Absolute. Ends with "/" if it was given as a directory.
    origin: int | str | None  # An earlier stage, an image, or None for the build context.
    owner: str | None
    mode: int | None
    unpack: bool
    context: str | None = None  # An upload of its own, in place of the build's.


@dataclass(frozen=True)
class MakeDirectory:
    line: int
    text: str
    path: str
    user: str


Step = Run | Copy | MakeDirectory


@dataclass(frozen=True)
class Plan:
    steps: list[Step]
    config: Config
    notes: list[str]
