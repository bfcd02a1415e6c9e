"""Finds out which runtimes work on this host, by running them."""

import platform
from pathlib import Path

from space.images.workshop import Workshop
from space.linux import hardware
from space.model.environment import Environment
from space.model.errors import HostError
from space.model.runtimes import Isolation
from space.worker.runtimes.interface import Runtime
from space.worker.runtimes.registry import known_runtimes


def host_fingerprint() -> list[object]:
    """While this stands, what a probe found still holds."""
    return [
        platform.release(),
        hardware.KVM_DEVICE.exists(),
        hardware.cpu_features(),
        hardware.timestamp_counter_mhz(),
    ]


def select(workshop: Workshop) -> tuple[list[Environment], dict[str, str], list[str]]:
    """The best working environment of each runtime, strongest first; why the others lack one; and notes."""
    runtimes = known_runtimes()
    working: dict[str, Environment] = {}
    reasons: dict[str, str] = {}
    notes = []
    for isolation in Isolation:
        for name, runtime in runtimes.items():
            if isolation in runtime.isolations and name not in working:
                try:
                    working[name] = _working(workshop, runtime, isolation)
                except HostError as error:
                    reasons[name] = f"{error.message} {error.hint}".strip().removesuffix(".")
                    notes.append(f"{name} as {isolation} is not available: {reasons[name]}")
    return list(working.values()), {name: why for name, why in reasons.items() if name not in working}, notes


def _working(workshop: Workshop, runtime: type[Runtime], isolation: Isolation) -> Environment:
    environment = runtime.install(workshop, isolation)

    def probe(verdict: Path) -> None:
        try:
            runtime(environment, workshop.artifacts).probe()
            verdict.write_text("")
        except HostError as error:
            # Only KVM is slow to fail. Other failures are tried again, since they may have been mended.
            if isolation is not Isolation.HARDWARE_VM:
                raise
            verdict.write_text(error.message)

    inputs = [environment.digest, host_fingerprint()]
    verdict = workshop.cache.get(
        f"probe-{runtime.name}-{isolation}", inputs, f"Trying {runtime.name} as {isolation}", probe
    )
    if failure := verdict.read_text():
        raise HostError(failure)
    return environment
