"""The console's terminal emulator, from Debian's package. apt checks that against Debian's signed index."""

import shutil
from pathlib import Path

from space.host.terminal import Terminal
from space.images.builder import ImageBuilder
from space.linux import files
from space.model.errors import HostError
from space.settings import Settings

PACKAGE = "node-xterm"
_FILES = {
    "xterm.js": "usr/share/nodejs/xterm/lib/xterm.js",
    "xterm.css": "usr/share/nodejs/xterm/css/xterm.css",
    "fit.js": "usr/share/nodejs/xterm-addon-fit/lib/xterm-addon-fit.js",
    "copyright": f"usr/share/doc/{PACKAGE}/copyright",
}


def fetch(builder: ImageBuilder, target: Path) -> None:
    tree = builder.debian.unpacked("the console's terminal", [PACKAGE])
    with files.building(target) as partial:
        partial.mkdir()
        for name, path in _FILES.items():
            if not (tree / path).is_file():
                raise HostError(f"Debian's {PACKAGE} has no /{path}")
            shutil.copyfile(tree / path, partial / name)


def provide(settings: Settings, terminal: Terminal, *, again: bool = False) -> None:
    """Fetches the terminal. A failure is a warning, and leaves an empty directory so no later start waits."""
    target = settings.installation.xterm_dir
    if target.exists() and not again:
        return
    fresh = target.with_suffix(".new")
    files.remove(fresh)
    try:
        fetch(ImageBuilder(settings, terminal.step), fresh)
    except HostError as error:
        target.mkdir(exist_ok=True)
        terminal.say(
            f"Warning: cannot get the console's terminal; `space setup` tries again. {error.message}"
        )
        return
    files.remove(target)
    fresh.rename(target)
