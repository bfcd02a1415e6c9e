"""The read-only system that every guest has at /.space: the agent and an interpreter of its own."""

import shutil
import tempfile
from pathlib import Path

import space.guest
from space.guest.process.spool import BACKGROUND
from space.images.ext4 import make_ext4
from space.images.kernel import SCRIPTS
from space.images.modules import add_modules
from space.images.programs import copy_out, libraries
from space.images.ssh import add_ssh
from space.linux.commands import run
from space.linux.libc import loader
from space.model.limits import MIB

AGENT_SOURCE = Path(space.guest.__file__).parent

# Large, or they would bring in large libraries. Without `_ssl`, asyncio also loads faster.
_LEFT_OUT = (
    "test unittest pydoc_data email xml xmlrpc sqlite3 curses dbm venv config-* "
    "_ssl.* _hashlib.* _sqlite3.* _curses* _dbm.* readline.* _uuid.* _test* xx* "
    "sitecustomize.py _sysconfigdata* __pycache__"
)


def build_system(packages: Path, root: Path) -> None:
    python = (packages / "usr/bin/python3").readlink().name
    standard = root / "lib" / python
    ignore = shutil.ignore_patterns(*_LEFT_OUT.split())
    shutil.copytree(packages / "usr/lib" / python, standard, symlinks=True, ignore=ignore)
    shutil.copytree(AGENT_SOURCE, standard / "space/guest", ignore=shutil.ignore_patterns("__pycache__"))
    (standard / "space/__init__.py").touch()
    shutil.copyfile(SCRIPTS / "init.sh", root / "init")
    shutil.copyfile(SCRIPTS / "overlay.sh", root / "overlay")
    (root / BACKGROUND.name).mkdir()
    (root / "docker").mkdir()
    for script in (SCRIPTS / "docker").glob("*.sh"):
        shutil.copyfile(script, root / "docker" / script.stem).chmod(0o755)

    copy_out(packages, "/usr/bin/busybox", root / "bin/busybox")
    shutil.copyfile(SCRIPTS / "sudo.sh", root / "bin/sudo")
    (root / "bin/sudo").chmod(0o755)
    # Not by its own name, or `pkill -f python` would kill the agent.
    copy_out(packages, "/usr/bin/python3", root / "bin/interpreter")
    extensions = [f"/usr/lib/{python}/lib-dynload/{path.name}" for path in standard.glob("lib-dynload/*.so")]
    for library in libraries(packages, ["/usr/bin/python3", *extensions]):
        copy_out(packages, library, root / "lib" / ("loader" if library == loader() else Path(library).name))
    add_ssh(packages, root)

    argv: list[str | Path] = [root / "lib/loader", "--library-path", root / "lib", root / "bin/interpreter"]
    argv += ["-I", "-S", "-B", "-m", "compileall", "-q", "-f", "--invalidation-mode=unchecked-hash"]
    run([*argv, "-s", root, "-p", "/.space", standard], timeout_s=300, name="compileall")
    run(["chmod", "-R", "u=rwX,go=rX", root])


def build_system_image(system: Path, modules_dir: Path | None, target: Path) -> None:
    """For a virtual machine."""
    with tempfile.TemporaryDirectory(prefix=".scratch", dir=target.parent) as scratch:
        tree = shutil.copytree(system, Path(scratch, "system"), symlinks=True)
        if modules_dir:
            add_modules(modules_dir, tree)
        run(["chmod", "-R", "u=rwX,go=rX", tree])
        make_ext4(tree, target, tree_size_mib(tree) * 5 // 4 + 8, read_only=True)


def tree_size_mib(tree: Path) -> int:
    return sum(path.lstat().st_size + 4096 for path in tree.rglob("*")) // MIB
