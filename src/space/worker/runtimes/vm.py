"""What the virtual machine runtimes share: one kernel, initramfs and system image, and one way to probe."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

from space.images import kernel
from space.images.artifacts import Artifacts
from space.images.workshop import Workshop
from space.linux import commands, hardware
from space.model.environment import BootProfile, Environment
from space.model.errors import HostError
from space.model.text import printable

# A guest on working KVM answers in well under a second, even on a busy host.
KVM_PROBE_WITHIN_S = 10

# With `quiet`, the console still shows a panic or a halt. A panic ends the machine at once.
_ARGUMENTS = ("quiet", "panic=-1", "cryptomgr.notests", "net.ifnames=0")


def boot_profile(workshop: Workshop, *arguments: str) -> BootProfile:
    return BootProfile(
        kernel=workshop.kernel,
        initramfs=workshop.initramfs,
        system_image=workshop.system_image,
        arguments=(*_ARGUMENTS, *arguments),
    )


def boot_files(environment: Environment, artifacts: Artifacts) -> dict[str, Path]:
    boot = environment.boot
    digests = {"kernel": boot.kernel, "initramfs": boot.initramfs, "system": boot.system_image}
    return {name: artifacts.path(digest) for name, digest in digests.items() if digest}


def require_kvm() -> None:
    """That it opens proves little: only a probe shows that it works."""
    try:
        os.close(os.open(hardware.KVM_DEVICE, os.O_RDWR))
    except OSError as error:
        raise HostError(f"cannot open {hardware.KVM_DEVICE}: {error.strerror}") from None


def run_probe(argv: commands.Argv, within_s: float) -> None:
    """`argv` boots the initramfs with PROBE_ARGUMENT. Exit codes prove nothing, so the guest must speak."""
    with subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={"PATH": commands.PATH},
    ) as vmm:
        try:
            with suppress(subprocess.TimeoutExpired):
                vmm.communicate(timeout=within_s)
            timed_out = vmm.poll() is None
        finally:
            vmm.kill()
        said = vmm.communicate()[0].decode(errors="replace")
    if kernel.PROBE_REPLY in said:
        return
    if timed_out:
        raise HostError(f"a test guest did not boot within {within_s:g} s")
    raise HostError(f"a test guest did not boot: {printable(' '.join(said.strip().splitlines()[-2:]))}")
