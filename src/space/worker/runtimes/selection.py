"""Finds out which runtimes work on this host, by running them."""

import platform
from pathlib import Path

from space.images.builder import ImageBuilder
from space.images.cache import stamp
from space.linux import hardware
from space.model.environment import Environment
from space.model.errors import HostError
from space.model.runtimes import Isolation
from space.settings import Settings
from space.worker.runtimes import registry
from space.worker.runtimes.interface import Runtime
from space.worker.runtimes.probes import TooSlow


def conditions(settings: Settings) -> list[object]:
    """Returns the inputs of `select`. Its result holds until they change."""
    supplied = (
        settings.firecracker_dir,
        settings.gvisor_dir,
        settings.guest_kernel,
        settings.guest_kernel_modules,
    )
    return [
        _host_fingerprint(settings),
        registry.registered(),
        [settings.runtimes, settings.min_isolation],
        [url and url.get_secret_value() for url in (settings.firecracker_url, settings.gvisor_url)],
        settings.gvisor_sha512,
        [path and stamp(path) for path in supplied],
    ]


def select(builder: ImageBuilder) -> tuple[list[Environment], dict[str, str]]:
    """Returns each runtime's best working environment, strongest first, and why the others have none."""
    settings = builder.settings
    runtimes, reasons = registry.known_runtimes()
    builder.notes += [f"{name} is not available: {reason}" for name, reason in reasons.items()]
    if unknown := set(settings.runtimes or ()) - runtimes.keys() - reasons.keys():
        raise HostError(f"setting runtimes: there is no {min(unknown)}; there are {', '.join(runtimes)}")
    working: dict[str, Environment] = {}
    for isolation in Isolation:
        for name, runtime in runtimes.items():
            if isolation not in runtime.isolations or name in working:
                continue
            if settings.runtimes and name not in settings.runtimes:
                reasons[name] = "the runtimes setting leaves it out"
            elif not isolation.is_at_least(settings.min_isolation):
                reasons[name] = f"here it would be {isolation}, and min_isolation is {settings.min_isolation}"
                builder.notes.append(f"{name} is not used: {reasons[name]}")
            else:
                try:
                    working[name] = _install_and_probe(builder, runtime, isolation)
                except HostError as error:
                    reasons[name] = f"{error.message} {error.hint}".strip().removesuffix(".")
                    builder.notes.append(f"{name} as {isolation} is not available: {reasons[name]}")
    return list(working.values()), {name: reason for name, reason in reasons.items() if name not in working}


def _host_fingerprint(settings: Settings) -> list[object]:
    return [
        platform.release(),
        hardware.KVM_DEVICE.exists(),
        hardware.cpu_features(),
        hardware.snapshot_host().model_dump(),
        hardware.timestamp_counter_mhz(),
        settings.kvm_probe_s,
    ]


def _install_and_probe(builder: ImageBuilder, runtime: type[Runtime], isolation: Isolation) -> Environment:
    environment = runtime.install(builder, isolation)

    def probe(verdict: Path) -> None:
        try:
            runtime(environment, builder.settings).probe()
            verdict.write_text("")
        except TooSlow as error:
            # Only KVM's is remembered. Other failures are quick to find again, and may have been fixed.
            if isolation is not Isolation.HARDWARE_VM:
                raise
            verdict.write_text(f"{error.message} (`space setup --refresh` tries again)")

    # A virtual machine's probe ends before it needs the system image.
    boot = environment.boot
    tried = [environment.runtime.binaries, boot.kernel or boot.system_image, boot.initramfs]
    inputs = [tried, boot.arguments, _host_fingerprint(builder.settings)]
    step = f"Trying {runtime.name} as {isolation}"
    if failure := builder.cache.get(f"probe-{runtime.name}-{isolation}", inputs, step, probe).read_text():
        raise HostError(failure)
    return environment
