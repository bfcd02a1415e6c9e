"""Runtime names, isolation classes, and which runtime a request gets."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

from pydantic import Field

from space.model.errors import FailedPrecondition, InvalidRequest

# The API's contract knows these, so asking for one that is absent is not a malformed request.
_SHORT_NAMES = {"fc": "firecracker", "ch": "cloud-hypervisor", "gv": "gvisor"}


class Isolation(StrEnum):
    """Strongest first."""

    HARDWARE_VM = "hardware-vm"
    USERSPACE_KERNEL = "userspace-kernel"
    EMULATED_VM = "emulated-vm"

    def is_at_least(self, other: "Isolation") -> bool:
        return list(Isolation).index(self) <= list(Isolation).index(other)

    @property
    def description(self) -> str:
        return _DESCRIPTIONS[self]


_DESCRIPTIONS = {
    Isolation.HARDWARE_VM: "a virtual machine with its own kernel, confined by the processor",
    Isolation.USERSPACE_KERNEL: "its own kernel in user space, between the code and the host; not a VM",
    Isolation.EMULATED_VM: "an emulated VM with its own kernel; slow, and QEMU promises no security for it",
}


def runtime_name(text: str) -> str:
    name = text.strip().lower()
    return _SHORT_NAMES.get(name, name)


def _resolved(asked: str | None, aliases: Mapping[str, str]) -> str:
    name = runtime_name(asked) if asked is not None else "auto"
    return aliases.get(name, name)


@dataclass(frozen=True)
class RuntimeInfo:
    """A runtime that a worker can run."""

    runtime: str
    isolation: Isolation
    environment: str


@dataclass(frozen=True)
class AvailableRuntimes:
    """The runtimes that a worker offers, the preferred one first, and why it lacks each other one."""

    usable: Annotated[list[RuntimeInfo], Field(alias="offers")]
    unavailable: dict[str, str]
    is_default_named: bool = False
    """Whether the operator named the first one as the default."""

    @property
    def default(self) -> RuntimeInfo | None:
        """The runtime that `auto` gets. Emulation is no security boundary, so someone has to name it."""
        allowed = (
            info for info in self.usable if self.is_default_named or info.isolation != Isolation.EMULATED_VM
        )
        return next(allowed, None)

    def preferring(self, asked: str, aliases: Mapping[str, str]) -> "AvailableRuntimes":
        if _resolved(asked, aliases) == "auto":
            return self
        first = self.choose(asked, aliases)
        return AvailableRuntimes(
            [first, *(info for info in self.usable if info != first)], self.unavailable, True
        )

    def choose(self, asked: str | None, aliases: Mapping[str, str]) -> RuntimeInfo:
        """Returns the runtime that was asked for. It gives another only where the operator made an alias."""
        name = _resolved(asked, aliases)
        for info in self.usable:
            if name == info.runtime or (name == "auto" and info == self.default):
                return info
        offered = ", ".join(info.runtime for info in self.usable)
        if name == "auto":
            raise FailedPrecondition(
                f"this server offers only {offered}, emulated, which is no security boundary. "
                "To accept that, name the runtime in the request, or in the server's setting `runtime`",
                field="runtime",
            )
        if name not in self.unavailable and name not in _SHORT_NAMES.values():
            raise InvalidRequest(f"unknown runtime; this server offers {offered}", field="runtime")
        why = self.unavailable.get(name, "Space has no adapter for it")
        raise FailedPrecondition(
            f"runtime {name} is not available: {why}. This server offers {offered}; "
            f"its operator can map one to another with --runtime-alias",
            field="runtime",
        )


def max_overrun_mib(share_mib: int) -> int:
    """How far past its share a kernel in user space may go, while a memory hog ends its last system call."""
    largest_read_mib, slack_mib = 2048, 512
    return max(share_mib, largest_read_mib) + slack_mib
