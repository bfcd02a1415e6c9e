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
    builder, guest = ImageBuilder(settings, terminal.step), directory / "guest"
    # Nodes that each fetched their own release could not wake each other's sandboxes.
    config: dict[str, object] = {"gvisor_url": "off", "firecracker_url": "off"}
    included = []
    for name in settings.runtimes or _RUNTIMES:
        try:
            if name not in _RUNTIMES:
                raise HostError(f"the image can hold only {', '.join(_RUNTIMES)}")
            if programs := _RUNTIMES[name](builder):
                shutil.copytree(programs, _path_under(guest, _PROGRAMS_DIR / name))
                config[f"{name}_dir"] = str(_PROGRAMS_DIR / name)
            included.append(name)
        except HostError as error:
            if settings.runtimes:
                raise HostError(f"cannot include {name}: {error.message}", hint=error.hint) from None
            builder.notes.append(f"{name} is left out: {error.message}")
    if not included:
        raise HostError("\n  ".join(["no runtime could be installed:", *builder.notes]))
    for note in builder.notes:
        terminal.say(note)
    for entry in builder.cache.used:
        _copy_entry(entry, settings.cache_dir, guest)
    _copy_entry(base.build_base(builder.cache, builder.debian)[1], settings.cache_dir, directory / "template")
    xterm.fetch(_untracked(builder), directory / "xterm")
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in (config | {"runtimes": included}).items())
    _path_under(guest, DEFAULT_CONFIG_FILE).write_text("".join(lines))


def _firecracker(builder: ImageBuilder) -> Path:
    """Avoids the runtime's `install`, which needs KVM on this host."""
    firecracker.version_of(programs := firecracker.programs(_untracked(builder)))
    vm.boot_profile(builder)
    return programs


def _qemu(builder: ImageBuilder) -> None:
    Qemu.install(builder, Isolation.EMULATED_VM)  # The same files serve with KVM.


def _gvisor(builder: ImageBuilder) -> Path:
    """Avoids the runtime's `install`, which would choose by what runs on this host."""
    _ = builder.system_erofs
    *preferred, last = gvisor.sources(_untracked(builder))
    for source in preferred:
        try:
            return source()
        except HostError as error:
            builder.notes.append(f"using Debian's gVisor, not the official release: {error.message}")
    return last()


# Each builds what its runtime needs, and returns the programs that the setting NAME_dir should name.
_RUNTIMES = {"firecracker": _firecracker, "qemu": _qemu, "gvisor": _gvisor}


def _untracked(builder: ImageBuilder) -> ImageBuilder:
    """Returns a builder whose cache entries stay out of the image."""
    other = ImageBuilder(builder.settings, builder.progress)
    other.notes = builder.notes
    return other


def _copy_entry(entry: Path, cache_dir: Path, root: Path) -> None:
    target = _path_under(root, _CACHE_DIR / entry.relative_to(cache_dir))
    if entry.parent.name.startswith("packages-"):
        # What is derived from packages needs only their entry's name; an operator's kernel needs busybox.
        target.mkdir()
        if (entry / _BUSYBOX).exists():
            shutil.copy(entry / _BUSYBOX, _path_under(target, Path("/", _BUSYBOX)))
    elif entry.is_dir():
        shutil.copytree(entry, target, symlinks=True, copy_function=files.link_or_copy)
    else:
        files.link_or_copy(entry, target)


def _path_under(root: Path, path: Path) -> Path:
    (target := root / path.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
    return target


if __name__ == "__main__":
    try:
        require_root("building the guest system")
        with tempfile.TemporaryDirectory() as data_dir:
            gather(load_settings(data_dir=data_dir), Terminal(), Path(sys.argv[1]))
    except HostError as failure:
        sys.exit(f"space: {failure.message}\n{failure.hint}".strip())
