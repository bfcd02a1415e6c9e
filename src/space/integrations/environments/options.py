"""What a task's files cannot say in Docker's terms."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

from space import policy
from space.integrations.environments.values import Section

_SIZES = ("vcpu", "memory_mib", "disk_mib")


@dataclass(frozen=True)
class Options:
    network_policy: dict[str, Any] | None = None
    """By default there is no network."""
    build_network_policy: dict[str, Any] | None = None
    """For RUN, which also gets the package mirrors."""
    runtime: str | None = None
    vcpu: int | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None
    """These three are for each sandbox. By default they follow from the services' limits."""
    queue_timeout: float | str | None = None
    max_lifetime: float | str | None = None

    def over(self, lower: Self) -> Self:
        """Takes from `lower` whatever is not set here."""
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(lower, **{name: value for name, value in own.items() if value is not None})


def read_options(section: Section) -> Options:
    """Reads `x-space`."""
    sizes = {key: section.number(key) for key in _SIZES}
    vcpu, memory_mib, disk_mib = (None if size is None else int(size) for size in sizes.values())
    return Options(
        network_policy=_read_policy(section, "network_policy", "allow"),
        build_network_policy=_read_policy(section, "build_network_policy", "build_allow"),
        runtime=section.text("runtime"),
        vcpu=vcpu,
        memory_mib=memory_mib,
        disk_mib=disk_mib,
        queue_timeout=section.text("queue_timeout"),
        max_lifetime=section.text("max_lifetime"),
    )


def _read_policy(section: Section, key: str, short_key: str) -> dict[str, Any] | None:
    whole, allowed = section.take(key), section.words(short_key)
    if whole is not None and (allowed is not None or not isinstance(whole, dict)):
        raise section.invalid(key, f"a mapping, and cannot go with {short_key}")
    return whole if allowed is None else policy(allowed)
