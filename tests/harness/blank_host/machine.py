"""Boots a blank host, and runs commands in it over SSH."""

import shlex
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

from space.host import mirrors, packages
from space.host.terminal import Terminal
from space.images import base
from space.linux import commands
from space.worker.runtimes.qemu import board
from tests.harness.blank_host import system
from tests.harness.blank_host.network import Network
from tests.harness.loopback import free_port
from tools import ROOT

CHECKOUT = "/opt/space"

_KERNEL_ARGUMENTS = (
    "root=/dev/vda rw console=ttyS0 panic=-1 cryptomgr.notests mitigations=off "
    "tsc_early_khz=1000000 tsc=reliable no_timer_check"
)


class Host:
    def __init__(self, directory, port, emulator):
        self.directory = directory
        self._emulator = emulator
        self._ssh = ["ssh", "-F", "none", "-S", "login", "-i", "key", "-p", str(port), "root@127.0.0.1"]
        for option in ("BatchMode=yes", "StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null"):
            self._ssh += ["-o", option]
        self._ssh += ["-o", "LogLevel=ERROR", "-o", "KexAlgorithms=curve25519-sha256"]
        self._login = None

    def run(self, script, *, stdin=b"", check=True):
        """Runs a script in the checkout, as root, in the session of one login. Returns its output."""
        print(f"{time.strftime('%T')} {self.directory.name}# {script}", flush=True)
        done = subprocess.run(
            [*self._ssh, f"set -eo pipefail; cd {CHECKOUT}; {script}"],
            input=stdin,
            stdout=subprocess.PIPE,
            stderr=sys.stderr,
            cwd=self.directory,
        )
        output = done.stdout.decode(errors="replace").strip()
        print(output, flush=True)
        assert not (check and done.returncode), f"{script} ended with code {done.returncode}"
        return output

    def write(self, path, text):
        self.run(f"install -D --mode=644 /dev/stdin {shlex.quote(path)}", stdin=text.encode())

    def receive(self, directory, names, target):
        """Copies these entries of this machine's `directory`."""
        archive = commands.run(["tar", "--create", "--", *names], cwd=directory, timeout_s=600)
        self.run(
            f"mkdir -p {target}; tar --extract --warning=no-timestamp --directory={target}", stdin=archive
        )

    @contextmanager
    def reaching(self, port):
        """In the block, this port of the host's loopback leads to the same port of this machine's."""
        forward = ["-R", f"127.0.0.1:{port}:127.0.0.1:{port}"]
        commands.run([*self._ssh, "-O", "forward", *forward], cwd=self.directory, timeout_s=600)
        try:
            yield
        finally:
            commands.run([*self._ssh, "-O", "cancel", *forward], cwd=self.directory, timeout_s=600)

    def log_in(self):
        """Waits for the host to boot, if need be."""
        self.log_out()
        while not (self.directory / "login").exists():
            assert self._emulator.poll() is None, f"QEMU ended; see {self.directory / 'console.log'}"
            if not self._login or self._login.poll() is not None:
                argv = [*self._ssh, "-M", "-N", "-q", "-o", "ConnectTimeout=120"]
                self._login = subprocess.Popen(argv, cwd=self.directory, stdin=subprocess.DEVNULL)
            time.sleep(1)
        self.run("systemctl is-system-running --wait", check=False)

    def log_out(self):
        if self._login:
            self._login.kill()
            self._login.wait()
        (self.directory / "login").unlink(missing_ok=True)

    def end_session(self):
        """As a logout does under KillUserProcesses: systemd ends all that is in the login's cgroup."""
        self._disconnected_by("loginctl terminate-session $XDG_SESSION_ID")

    def reboot(self):
        self._disconnected_by("touch /run/last-boot; systemctl reboot")
        while self.run("test -e /run/last-boot || echo rebooted", check=False) != "rebooted":
            self.log_in()

    def _disconnected_by(self, script):
        self.run(script, check=False)
        self._login.wait()
        self.log_in()


@contextmanager
def booted(image_builder, directory, files):
    """Yields a host that has this checkout. A disk that is already in `directory` is booted unchanged."""
    packages.install([] if commands.find("ssh") else ["openssh-client"], Terminal(assume_yes=True))
    tree = system.installed(image_builder)
    network = Network(mirrors.discover(base.build_base(image_builder.cache, image_builder.debian)[1]))
    if not (disk := directory / "disk").exists():
        (directory / "key").unlink(missing_ok=True)
        commands.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / "key"])
        usual = system.configuration(tree, network, (directory / "key.pub").read_text())
        system.make_disk(tree, disk, usual | {f"{CHECKOUT}/README.md": ""} | files)
    port = free_port()
    netdev = network.netdev(image_builder.guest_packages / "usr/bin/busybox", port)
    with ExitStack() as stack:
        log = stack.enter_context((directory / "console.log").open("ab"))
        argv = _command(image_builder, tree, netdev)
        emulator = stack.enter_context(
            subprocess.Popen(argv, cwd=directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        )
        stack.callback(emulator.kill)
        host = Host(directory, port, emulator)
        stack.callback(host.log_out)
        host.log_in()
        listed = commands.run(["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT).decode()
        host.run("find src -type f ! -name '*.pyc' -delete", check=False)  # Of the last run on this disk.
        host.receive(ROOT, [name for name in listed.split("\0") if (ROOT / name).is_file()], CHECKOUT)
        yield host
        host.run("sync")


def _command(image_builder, tree, netdev):
    qemu = image_builder.debian.unpacked("QEMU", [board.board().package, "util-linux"])
    libraries = qemu / "usr/lib/x86_64-linux-gnu"
    options = f"""
        -nodefaults -no-user-config -display none -serial stdio
        -machine q35 -accel tcg -smp 1 -m 4G
        # Like most clouds' servers, it has no KVM.
        -cpu {board.board().emulated_cpu},svm=off
        # Its clock counts instructions, one a nanosecond, so its deadlines hold under any load here.
        -icount shift=0
        -kernel {shlex.quote(str(next(tree.glob("boot/vmlinuz-*"))))}
        -initrd {shlex.quote(str(next(tree.glob("boot/initrd.img-*"))))}
        -append {shlex.quote(_KERNEL_ARGUMENTS)}
        -drive id=root,file=disk,format=raw,if=none,cache=unsafe
        -device virtio-blk-pci,drive=root
        -netdev {shlex.quote(netdev)}
        -device virtio-net-pci,netdev=link,romfile=
        -device virtio-rng-pci
    """
    return [
        *shlex.split("setpriv --pdeathsig=KILL nice -n 10"),
        libraries / "ld-linux-x86-64.so.2",
        "--library-path",
        libraries,
        qemu / "usr/bin/qemu-system-x86_64",
        "-L",
        qemu / "usr/share/qemu",
        "-L",
        qemu / "usr/share/seabios",
        *shlex.split(options, comments=True),
    ]
