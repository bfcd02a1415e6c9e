"""The baselines that are containers: runc, podman, and runsc with its own defaults."""

import json
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from space.linux import commands
from space.linux.commands import Argv
from space.model.errors import HostError
from space.model.ids import IdKind

_TIMEOUT_S = 600
_PODMAN_RUN = (
    "run",
    "--network=none",
    # Its defaults are above the hard limits of some hosts.
    "--ulimit=nofile=1024:1024",
    "--ulimit=nproc=4096:4096",
    # Below our own cgroup, as runc does, and with no parent group that would be left behind.
    "--cgroup-parent=.",
    "--cgroups=no-conmon",
    "--stop-timeout=0",
)


def call(argv: Argv, env: Mapping[str, str] | None = None) -> None:
    """Runs a program with no timeout and no pipes: waiting for either would be charged to it."""
    if code := subprocess.call(argv, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL):
        raise HostError(f"{Path(argv[0]).name} failed with exit code {code}")


class Runc:
    """`runc run` of `true`, with runc's default configuration."""

    def __init__(self, directory: Path, root: Path) -> None:
        _write_bundle(directory, root, ["true"], is_read_only=True)
        program = str(commands.find("runc"))
        self._argv = [program, f"--root={directory}/state", "run", f"--bundle={directory}"]

    def run(self) -> None:
        call([*self._argv, IdKind.SANDBOX.new()])


class OptionalEngine(ABC):
    """A baseline that the benchmark can do without."""

    name: str

    @abstractmethod
    def output_of(self, argv: list[str]) -> str:
        """Runs a command in a new container."""

    def problem(self) -> str | None:
        """Tries a container, and returns why it does not work."""
        try:
            self.output_of(["true"])
        except HostError as error:
            return " ".join(error.message.split())
        return None


class Runsc(OptionalEngine):
    """gVisor with none of Space's flags, mounts or agent. By default it keeps new files in its own kernel."""

    name = "runsc"

    def __init__(self, program: Path, directory: Path, root: Path) -> None:
        self._program = program
        self._directory = directory
        self._root = root

    def output_of(self, argv: list[str]) -> str:
        _write_bundle(self._directory, self._root, argv, is_read_only=False)
        flags = [f"--root={self._directory}/state", "--network=none", "--ignore-cgroups"]
        # In a mount namespace of its own, so that no mount outlives it.
        runsc: Argv = ["unshare", "--mount", self._program, *flags, "run", IdKind.SANDBOX.new()]
        return commands.run(runsc, cwd=self._directory, timeout_s=_TIMEOUT_S, name=self.name).decode()


class Podman(OptionalEngine):
    """A private podman. Unless it is given an image, its root is a plain directory, with nothing to mount."""

    name = "podman"

    def __init__(self, directory: Path, runtime_dir: Path, root: Path) -> None:
        directory.mkdir(exist_ok=True)
        # Its default locks are in memory that every podman on the host shares.
        (directory / "containers.conf").write_text('[engine]\nlock_type = "file"\n')
        self.env = {"CONTAINERS_CONF": str(directory / "containers.conf"), "PATH": commands.PATH}
        self.images_dir = directory / "images"
        self._directory = directory
        self._root = root
        self._argv = [
            commands.find(self.name) or self.name,
            f"--root={directory}/storage",
            f"--runroot={runtime_dir}/run",
            f"--tmpdir={runtime_dir}/tmp",
            "--storage-driver=vfs",  # There are no layers, and this one mounts nothing.
            "--cgroup-manager=cgroupfs",
            "--events-backend=file",
        ]
        if not Path("/sys/fs/cgroup/cgroup.controllers").exists():
            self._argv.append("--runtime=runc")  # crun, its default, refuses a mix of cgroup v1 and v2.
        self._with_images = [
            *self._argv,
            f"--root={self.images_dir}",
            f"--runroot={runtime_dir}/images-run",
            f"--tmpdir={runtime_dir}/images-tmp",
            "--storage-driver=overlay",
            "--storage-opt=overlay.skip_mount_home=true",  # That mount would be left behind.
        ]
        # The host's own could send a pull to a mirror.
        (directory / "registries.conf").touch()
        self.env |= {
            "CONTAINERS_REGISTRIES_CONF": str(directory / "registries.conf"),
            "TMPDIR": str(directory),
        }

    @classmethod
    def version(cls) -> str | None:
        with suppress(HostError):
            return commands.run([cls.name, "--version"]).decode().strip().replace(" version", "")
        return None

    def run_argv(self, argv: list[str], option: str = "--rm") -> list[str]:
        return [*self._argv, *_PODMAN_RUN, option, "--rootfs", str(self._root), *argv]

    def output_of(self, argv: list[str]) -> str:
        return self._run(self.run_argv(argv))

    def output_of_image(self, image: str, argv: list[str]) -> str:
        """Pulls an image from a registry that has no TLS, and runs a command in a new container of it."""
        return self._run([*self._with_images, *_PODMAN_RUN, "--rm", "--tls-verify=false", image, *argv])

    @contextmanager
    def running(self) -> Iterator[list[str]]:
        """Starts a container, and yields the command that runs a program in it."""
        container = self._run(self.run_argv(["sleep", "infinity"], "--detach")).strip()
        yield [*self._argv, "exec", container]
        self._run([*self._argv, "rm", "--force", container])

    def close(self) -> None:
        """Removes any container, and waits for the processes that podman leaves to clean up after one."""
        for argv in (self._argv, self._with_images) if self.images_dir.exists() else (self._argv,):
            with suppress(HostError):
                self._run([*argv, "rm", "--all", "--force"])
        deadline = time.monotonic() + 60
        while _is_any_argument_under(self._directory) and time.monotonic() < deadline:
            time.sleep(0.05)

    def _run(self, argv: list[str]) -> str:
        if not commands.find(self.name):
            raise HostError(f"{self.name} is not installed")
        # With none of the caller's variables, which could name another podman service, or its logins.
        alone = ["env", "-i", *(f"{name}={value}" for name, value in self.env.items()), *argv]
        return commands.run(alone, timeout_s=_TIMEOUT_S, name=self.name).decode()


def _write_bundle(bundle: Path, root: Path, argv: list[str], *, is_read_only: bool) -> None:
    if not bundle.exists():
        bundle.mkdir()
        commands.run(["runc", "spec"], cwd=bundle)
    config = json.loads((bundle / "config.json").read_text())
    config["root"] = {"path": str(root), "readonly": is_read_only}
    config["process"] |= {"terminal": False, "args": argv}
    (bundle / "config.json").write_text(json.dumps(config))


def _is_any_argument_under(directory: Path) -> bool:
    for process in Path("/proc").iterdir():
        with suppress(OSError):  # It has ended.
            if process.name.isdecimal() and bytes(directory) + b"/" in (process / "cmdline").read_bytes():
                return True
    return False
