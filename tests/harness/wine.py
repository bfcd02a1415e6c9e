"""Python for Windows under Debian's Wine, which has Windows's modules, paths, sockets and event loop."""

import os
import struct
import subprocess
from contextlib import contextmanager
from pathlib import Path

from space.host import packages
from space.host.terminal import Terminal
from tests.harness import conda
from tests.harness.cache import host_cache
from tests.harness.distributions import UV, run

_PROGRAMS = Path("/usr/lib/wine")


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


class Windows:
    def __init__(self, directory):
        self._python = conda.installed(host_cache(), "windows-python") / "python.exe"
        self._user_base = directory / "python"
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(directory),
            "LANG": "C.UTF-8",  # For Wine's names of files. Python still gets the code page 1252.
            "WINEPREFIX": str(directory / "wine"),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "mscoree,mshtml=",  # Or Wine would offer to download them.
            "PYTHONUSERBASE": windows_path(self._user_base),
            "PYTHONPYCACHEPREFIX": windows_path(directory / "bytecode"),
        }

    def install(self, requirement):
        options = ["--python-platform", "windows", "--python-version", "3.12", "--only-binary", ":all:"]
        run(
            *UV,
            "pip",
            "install",
            *options,
            "--target",
            self._user_base / "Python312/site-packages",
            requirement,
        )

    def spawn(self, *arguments, env=None, **options):
        """Starts Python. Wine can give it only pipes as standard streams."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        argv = [_PROGRAMS / "wine64", self._python, *arguments]
        return subprocess.Popen(argv, env=self.env | (env or {}), **pipes, **options)

    def python(self, *arguments, stdin=b"", check=True, **options):
        with self.spawn(*arguments, **options) as process:
            stdout, stderr = process.communicate(stdin)
        assert not check or process.returncode == 0, stderr.decode(errors="replace")
        return subprocess.CompletedProcess(
            arguments, process.returncode, stdout, stderr.decode(errors="replace")
        )

    def space(self, *arguments, **options):
        return self.python("-P", "-m", "space", *arguments, **options)


def _forwarding_dll(name, target):
    """A DLL with no code, and one export that names another DLL's function. See Microsoft's "PE Format"."""
    at, size = 0x1000, 0x200  # Of its only section: the export directory, its three tables, and the names.
    exports = struct.pack("<12x7I", at + 50, 1, 1, 1, at + 40, at + 44, at + 48)
    exports += struct.pack("<IIH", at + 51 + len(name), at + 50, 0) + name + b"\0" + target
    headers = b"MZ" + struct.pack("<58xI", 64) + b"PE\0\0" + struct.pack("<HH12xHH", 0x8664, 1, 240, 0x2022)
    headers += struct.pack("<H22xQII8xH6xII4xH38xI", 0x20B, 0x180000000, at, size, 6, 2 * at, size, 3, 16)
    headers += struct.pack("<II120x", at, size)
    headers += struct.pack("<8s4I12xI", b".edata", size, at, size, size, 0x40000040)
    return headers.ljust(size, b"\0") + exports.ljust(size, b"\0")


@contextmanager
def running_windows(directory):
    windows = Windows(directory)
    if not (_PROGRAMS / "wine64").exists():
        packages.install(["wine64"], Terminal(assume_yes=True))
    (directory / "wine").mkdir()
    # Started first, or Wine's services would keep the first program's pipes open.
    quiet = {"env": windows.env} | dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    subprocess.run([_PROGRAMS / "wineserver64", "--persistent"], check=True, **quiet)
    try:
        subprocess.run([_PROGRAMS / "wine64", "wineboot", "--init"], check=True, **quiet)
        # Rust's programs, and so pydantic, need this one function. Debian 12's Wine lacks it.
        if not (library := directory / "wine/drive_c/windows/system32/bcryptprimitives.dll").exists():
            library.write_bytes(_forwarding_dll(b"ProcessPrng", b"advapi32.SystemFunction036"))
        yield windows
    finally:
        subprocess.run([_PROGRAMS / "wineserver64", "--kill"], check=False, **quiet)  # Only this prefix's.
