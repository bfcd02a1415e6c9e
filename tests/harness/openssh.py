"""Debian's ssh, scp, sftp and rsync, run from the packages that set-up has fetched."""

import shlex
import subprocess

from space.linux.hardware import architecture
from space.linux.libc import loader
from tests.harness.server import SPACE


class OpenSsh:
    def __init__(self, server, home, config=""):
        self.home, self.config = home, home / ".ssh/config"
        self.config.parent.mkdir()
        self.config.write_text(config)
        tree, programs = server.image_builder().guest_packages, home / "bin"
        libraries = tree / f"usr/lib/{architecture()}-linux-gnu"
        start = [libraries / loader().rpartition("/")[2], "--library-path", libraries]
        # ssh finds its settings by /etc/passwd, not by HOME; scp and sftp find ssh by a fixed path.
        options = {"ssh": ["-F", self.config], "rsync": []}
        options |= {name: ["-S", programs / "ssh"] for name in ("scp", "sftp")}
        programs.mkdir()
        for name, words in options.items():
            command = shlex.join(map(str, [*start, tree / "usr/bin" / name, *words]))
            (programs / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (programs / name).chmod(0o755)
        self.env = server.env | {"HOME": str(home), "PATH": f"{programs}:{server.env['PATH']}"}
        self.env.pop("XDG_CONFIG_HOME", None)

    def space(self, *arguments, **options):
        return self.run(*SPACE, *arguments, **options)

    def run(self, *argv, typed=b"", check=True):
        done = subprocess.run(argv, env=self.env, input=typed, capture_output=True, cwd=self.home)
        assert not check or (done.returncode, done.stderr) == (0, b""), done.stderr
        return done

    def spawn(self, *argv):
        return subprocess.Popen(argv, env=self.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
