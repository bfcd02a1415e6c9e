"""Users who are not root. Each is a uid with a temporary home, and is in none of this host's files."""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import space
from space import Client
from space.host import packages, services
from space.host.terminal import Terminal
from space.images import base
from space.installation import Installation
from space.linux import commands, files
from space.worker.runtimes.gvisor import release
from tests.harness import host
from tests.harness.server import NO_HUB, Server, hub_at
from tests.harness.waiting import eventually

_INHERITED = ("SPACE_DEBIAN_MIRROR", "SPACE_GVISOR_DIR", "http_proxy", "https_proxy", "no_proxy")
# The checkout may be in root's home. What is in `etc` lies over /etc, for this command alone.
_PREPARE = """
mount --bind "$1" "$0/venv"
mount -t overlay -o "lowerdir=$0/etc:/etc" overlay /etc
shift
exec "$@"
"""


class User:
    def __init__(self, top):
        self.top, self.home, self.etc = top, top / "home", top / "etc"
        self.uid, self.groups = random.SystemRandom().randrange(2_000_000, 3_000_000), []
        self.installation = Installation(self.home / ".local/share/space", is_private=True)
        self.python = top / "venv/bin/python"
        top.chmod(0o755)
        for directory in (self.home, self.etc / "space", top / "venv"):
            directory.mkdir(parents=True)
        (self.etc / "space/space.toml").touch()
        shutil.copytree(Path(space.__file__).parent, top / "src/space")
        commands.run(["chmod", "-R", "u=rwX,go=rX", top])
        self.own(self.home)
        self.env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        self.env |= {"HOME": str(self.home), "PATH": "/usr/bin:/bin", "PYTHONPATH": str(top / "src")}
        self.configure(gvisor_url="off", package_mirrors="off", registry_aliases=hub_at(NO_HUB))

    def configure(self, **settings):
        self.env |= {f"SPACE_{name.upper()}": str(value) for name, value in settings.items()}

    def own(self, path):
        commands.run(["chown", "-R", f"{self.uid}:{self.uid}", path])

    def run(self, *argv, check=True, **env):
        groups = f"--groups={','.join(map(str, self.groups))}" if self.groups else "--clear-groups"
        prepare = ["unshare", "--mount", "sh", "-ec", _PREPARE, self.top, sys.prefix]
        done = subprocess.run(
            [*prepare, "setpriv", f"--reuid={self.uid}", f"--regid={self.uid}", groups, *argv],
            env=self.env | env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            cwd=self.home,
        )
        assert not check or done.returncode == 0, done.stderr + self.logs()[-10_000:]
        return done

    def cli(self, *arguments, **options):
        return self.run(self.python, "-P", "-m", "space", *arguments, **options)

    def findings(self):
        return json.loads(self.cli("doctor", "--json", check=False).stdout)

    def connect(self):
        installation = self.installation
        return Client(installation.url_file.read_text(), installation.api_key_file.read_text().strip())

    def pid(self, service):
        process = services.running(self.installation, service)
        return process and process.pid

    def pids(self):
        """Every live process of this uid."""
        pids = (int(path.name) for path in Path("/proc").glob("[0-9]*"))
        return {pid for pid in pids if _uid_of(pid) == self.uid and host.is_alive(pid)}

    def logs(self):
        return "".join(log.read_text(errors="replace") for log in self.installation.log_dir.glob("*.log"))

    def copy_downloads(self):
        """Gives it root's copy of what takes minutes to fetch and build."""
        builder, data_dir = Server(self.top / "root").image_builder(), self.installation.data_dir
        install_packages(builder.settings)
        base.build_base(builder.cache, builder.debian)
        release.sources(builder)[-1]()
        assert builder.system_tar
        for entry in builder.cache.used:
            (copy := data_dir / "cache/v1" / entry.parent.name / entry.name).parent.mkdir(parents=True)
            # A later step's key has only the name of a tree of packages.
            copy.mkdir() if entry.parent.name.startswith("packages-") else commands.run(
                ["cp", "-a", entry, copy]
            )
        self.installation.xterm_dir.mkdir()
        self.own(self.home)


def install_packages(settings):
    wanted = packages.missing(settings) + ([] if commands.find("fakeroot") else ["fakeroot"])
    packages.install(wanted, Terminal(assume_yes=True))


@contextmanager
def new_user():
    """Afterwards, stops the user's server and checks that it has left no process and logged no traceback."""
    # Not in pytest's directory, which only root can enter.
    user = User(Path(tempfile.mkdtemp(prefix="space-", dir="/var/tmp")))
    try:
        yield user
        assert "Traceback" not in user.logs(), user.logs()[-10_000:]
    finally:
        try:
            if user.installation.runtime_dir.exists():
                user.cli("--data-dir", user.installation.data_dir, "down", "--no-suspend")
            eventually(lambda: not user.pids(), "the user's processes to end")
        finally:
            files.remove(user.top)


def _uid_of(pid):
    try:
        return int(host.status(pid)["Uid"][0])
    except (FileNotFoundError, ProcessLookupError):
        return None
