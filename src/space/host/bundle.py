"""Gathers the guest system for the container image: `python -m space.host.bundle DIRECTORY`.

It makes two trees to lay over the image's root: `template`, which seldom changes, and `guest`. With them,
set-up in a container only copies and probes. A third, `xterm`, is the console's terminal.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from space.host import packages, xterm
from space.host.accounts import require_root
from space.host.terminal import Terminal
from space.images import base
from space.images.builder import ImageBuilder
from space.installation import DEFAULT_CONFIG_FILE
from space.linux import files
from space.model.errors import HostError
from space.model.runtimes import Isolation
from space.settings import Settings, load_settings
from space.worker.runtimes import vm
from space.worker.runtimes.firecracker import release as firecracker
from space.worker.runtimes.gvisor import release as gvisor
from space.worker.runtimes.qemu import Qemu

_CACHE_DIR: Path = Settings.model_fields["cache_dir"].default
_PROGRAMS_DIR = Path("/usr/local/libexec/space")
_BUSYBOX = "usr/bin/busybox"


def gather(settings: Settings, terminal: Terminal, directory: Path) -> None:
    if settings.guest_kernel:
        raise HostError(
            "the image cannot hold the kernel that guest_kernel names",
            hint="Mount it into the workers' Pods, and give the setting there.",
        )
    os.environ.update(settings.proxies.variables)
    packages.install([name for name in packages.missing(settings) if name != "postgresql"], terminal)
    workshop, guest = ImageBuilder(settings, terminal.step), directory / "guest"
    # Nodes that each fetched their own release could not wake each other's sandboxes.
    config: dict[str, object] = {"gvisor_url": "off", "firecracker_url": "off"}
    included = []
    for name in settings.runtimes or _RUNTIMES:
        try:
            if name not in _RUNTIMES:
                raise HostError(f"the image can hold only {', '.join(_RUNTIMES)}")
            if programs := _RUNTIMES[name](workshop):
                shutil.copytree(programs, _below(guest, _PROGRAMS_DIR / name))
                config[f"{name}_dir"] = str(_PROGRAMS_DIR / name)
            included.append(name)
        except HostError as error:
            if settings.runtimes:
                raise HostError(f"cannot include {name}: {error.message}", hint=error.hint) from None
            workshop.notes.append(f"{name} is left out: {error.message}")
    if not included:
        raise HostError("\n  ".join(["no runtime could be installed:", *workshop.notes]))
    for note in workshop.notes:
        terminal.say(note)
    for entry in workshop.cache.used:
        _copy_entry(entry, settings.cache_dir, guest)
    _copy_entry(
        base.build_base(workshop.cache, workshop.debian)[1], settings.cache_dir, directory / "template"
    )
    xterm.fetch(_aside(workshop), directory / "xterm")
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in (config | {"runtimes": included}).items())
    _below(guest, DEFAULT_CONFIG_FILE).write_text("".join(lines))


def _firecracker(workshop: ImageBuilder) -> Path:
    """Not `install`, which wants KVM on this host."""
    firecracker.version_of(programs := firecracker.programs(_aside(workshop)))
    vm.boot_profile(workshop)
    return programs


def _qemu(workshop: ImageBuilder) -> None:
    Qemu.install(workshop, Isolation.EMULATED_VM)  # The same files serve with KVM.


def _gvisor(workshop: ImageBuilder) -> Path:
    """Not `install`, which would choose by what runs on this host."""
    _ = workshop.system_erofs
    *preferred, last = gvisor.sources(_aside(workshop))
    for source in preferred:
        try:
            return source()
        except HostError as error:
            workshop.notes.append(f"using Debian's gVisor, not the official release: {error.message}")
    return last()


# Each builds what its runtime needs, and returns the programs that the setting NAME_dir should name.
_RUNTIMES = {"firecracker": _firecracker, "qemu": _qemu, "gvisor": _gvisor}


def _aside(workshop: ImageBuilder) -> ImageBuilder:
    """One whose cache entries stay out of the image."""
    other = ImageBuilder(workshop.settings, workshop.progress)
    other.notes = workshop.notes
    return other


def _copy_entry(entry: Path, cache_dir: Path, root: Path) -> None:
    target = _below(root, _CACHE_DIR / entry.relative_to(cache_dir))
    if entry.parent.name.startswith("packages-"):
        # What is derived from packages needs only their entry's name; an operator's kernel needs busybox.
        target.mkdir()
        if (entry / _BUSYBOX).exists():
            shutil.copy(entry / _BUSYBOX, _below(target, Path("/", _BUSYBOX)))
    elif entry.is_dir():
        shutil.copytree(entry, target, symlinks=True, copy_function=files.link_or_copy)
    else:
        files.link_or_copy(entry, target)


def _below(root: Path, path: Path) -> Path:
    (target := root / path.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
    return target


if __name__ == "__main__":
    try:
        require_root("building the guest system")
        with tempfile.TemporaryDirectory() as data_dir:
            gather(load_settings(data_dir=data_dir), Terminal(), Path(sys.argv[1]))
    except HostError as failure:
        sys.exit(f"space: {failure.message}\n{failure.hint}".strip())
