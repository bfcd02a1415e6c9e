"""The part of the guest's system that serves `space ssh` on any image: OpenSSH, rsync and their scripts."""

from pathlib import Path

from space.guest.ssh import ROOT
from space.images.programs import copy_out, libraries
from space.linux.hardware import architecture
from space.linux.libc import loader

PACKAGES = ("openssh-server", "rsync", "libnss-wrapper")

# For each script, the program that it runs.
_PROGRAMS = {
    "sshd": "/usr/sbin/sshd",
    "sshd-session": "/usr/lib/openssh/sshd-session",
    "sshd-auth": "/usr/lib/openssh/sshd-auth",
    "ssh-keygen": "/usr/bin/ssh-keygen",
    "bin/scp": "/usr/bin/scp",
    "bin/rsync": "/usr/bin/rsync",
}
_NSS_WRAPPER = "libnss_wrapper.so"
_LOADER = "/.space/lib/loader --library-path /.space/lib"
_PYTHON = f"{_LOADER} /.space/bin/interpreter -I -S -X utf8"


def add_ssh(packages: Path, system: Path) -> None:
    """Adds it to `system`, which already has the loader and the interpreter."""
    root = system / Path(ROOT).name
    wrapper = f"/usr/lib/{architecture()}-linux-gnu/{_NSS_WRAPPER}"
    for library in {wrapper, *libraries(packages, _PROGRAMS.values())} - {loader()}:
        copy_out(packages, library, system / "lib" / Path(library).name)
    for script, program in _PROGRAMS.items():
        copy_out(packages, program, root / "programs" / (name := Path(program).name))
        # The image's libraries and OpenSSL settings are for its own programs.
        _write_script(
            root / script,
            "unset LD_PRELOAD LD_AUDIT",
            "export OPENSSL_CONF=/dev/null",
            f'exec {_LOADER} --preload {_NSS_WRAPPER} {ROOT}/programs/{name} "$@"',
        )
    _write_script(root / "shell", f'exec {_PYTHON} -m space.guest.ssh.session "$@"')
    # It stays, as the parent whose variables the server reads.
    _write_script(
        root / "serve", f'/.space/bin/busybox env -i {_PYTHON} -m space.guest.ssh.server "$@"', "exit"
    )


def _write_script(path: Path, *lines: str) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(["#!/.space/bin/busybox sh", *lines, ""]))
    path.chmod(0o755)
