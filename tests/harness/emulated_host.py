"""A host with working KVM and cgroup v2, for machines that have neither: QEMU emulates AMD's SVM.

It sees this machine's files, read-only, and has no network. It shows how a runtime behaves, not how fast.
"""

import compileall
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import space
from space.images import kernel
from space.images.catalog import read_catalog
from space.linux import hardware
from space.worker.runtimes.qemu import board
from tests.harness import s3
from tests.harness.server import Server
from tests.upgrade import release

OPTION = "--emulated-host"
_INSIDE = "SPACE_TESTS_EMULATED"
_MODULES = shlex.split("""
    virtio_pci virtio_blk 9pnet_virtio 9p overlay crc32c_generic btrfs loop ext4
    kvm_amd tun veth nf_tables nft_reject_inet nft_ct nft_limit nft_chain_nat nft_redir
""")
_KERNEL_ARGUMENTS = shlex.split(
    "console=ttyS0 reboot=t loglevel=2 panic=-1 cryptomgr.notests mitigations=off tsc=reliable no_timer_check"
)
_RESULT_LINE = "pytest ended with code"
_INIT = """#!/busybox sh
set -e
/busybox mount -t devtmpfs dev /dev
exec </dev/null >/dev/console 2>&1
/busybox mount -t proc proc /proc
for module in {modules}; do insmod /$module.ko; done
mkdir /lower /upper
mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /lower
mount -t tmpfs upper /upper
mkdir /upper/files /upper/work
mount -t overlay -o lowerdir=/lower,upperdir=/upper/files,workdir=/upper/work root /root
mount -t btrfs -o noatime,nobarrier /dev/vda /root/var/tmp
mount -t tmpfs -o mode=755 run /root/run
mount -t sysfs sys /root/sys
echo 0 >/root/sys/module/kvm/parameters/halt_poll_ns
mount -t cgroup2 -o favordynmods cgroup /root/sys/fs/cgroup
mkdir /dev/shm
mount -t tmpfs shm /dev/shm
ln -s /proc/self/fd /dev/fd
for point in dev proc; do mount -o move /$point /root/$point; done
/busybox ip link set lo up
/busybox cp /busybox /root/run
exec /busybox switch_root /root /bin/sh -c {script}
"""


def is_inside():
    return _INSIDE in os.environ


def rounds(usual):
    """How often to repeat: less inside the emulated host, where everything takes fifty times as long."""
    return max(usual // 10, 3) if is_inside() else usual


def is_needed():
    """Whether there is a Firecracker to test, and it cannot run here."""
    if is_inside() or not os.environ.get("SPACE_FIRECRACKER_DIR") or hardware.architecture() != "x86_64":
        return False
    return "firecracker" in set_up("firecracker,qemu").unavailable


def set_up(runtimes):
    """Builds all that the emulated host will need, since it cannot download. Returns the catalog."""
    with tempfile.TemporaryDirectory() as scratch:
        server = Server(Path(scratch), runtimes=runtimes)
        subprocess.run([sys.executable, "-m", "space", "setup", "--yes"], env=server.env, check=True)
        return read_catalog(server.installation)


def run_tests(arguments, runtime):
    """Runs pytest in the emulated host, and returns its exit code."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        debian = Server(Path(scratch)).image_builder().debian
        # Not the guests' cloud kernel, which has no 9p.
        linux = debian.unpacked("the emulated host's kernel", ["linux-image-amd64", "busybox-static"])
        qemu = debian.unpacked("QEMU", [board.board().package, "util-linux"])
        # What tests would download in there.
        debian.unpacked("musl", ["musl"])
        s3.program()
        if release.FIRECRACKER_DIR:
            release.prepare_for_emulation()
        # Or each of its services would compile what it imports.
        compileall.compile_dir(Path(space.__file__).parent, quiet=1)
        _prepare(Path(scratch), linux, arguments, runtime)
        with subprocess.Popen(
            _command(qemu), cwd=scratch, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
        ) as host:
            try:
                code = 1
                for line in host.stdout:
                    print(text := line.decode(errors="replace").rstrip(), flush=True)
                    if text.startswith(_RESULT_LINE):
                        code = int(text.split()[-1])
            finally:
                host.kill()
    return code


def _test_files(arguments):
    """Collected outside the emulated host, where importing every test takes seconds, not minutes."""
    listed = subprocess.run(
        [sys.executable, "-m", "pytest", *arguments, "--collect-only", "--verbosity=-1"],
        env=os.environ | {"SPACE_FIRECRACKER_DIR": ""},
        stdout=subprocess.PIPE,
        text=True,
    )
    return sorted(set(re.findall(r"(?m)^(tests/\S+?\.py)::", listed.stdout)))


def _prepare(scratch, linux, arguments, runtime):
    env = {name: value for name, value in os.environ.items() if name.startswith("SPACE_") or name == "PATH"}
    env = {"SPACE_RUNTIMES": runtime, "SPACE_KVM_PROBE_S": "300", "SPACE_GUEST_SILENCE_S": "60", **env}
    variables = [f"{name}={value}" for name, value in (env | {_INSIDE: "1", "TMPDIR": "/var/tmp"}).items()]
    pytest = [
        "env",
        *variables,
        sys.executable,
        *shlex.split("-m pytest -v --color=no --timeout=1800"),
        *shlex.split("--disable-plugin-autoload -p xdist.plugin -p pytest_timeout"),
        f"--override-ini=testpaths={shlex.join(_test_files(arguments))}",
        *arguments,
    ]
    script = f"cd {shlex.quote(str(Path.cwd()))}; {shlex.join(pytest)}; "
    script += f"echo {_RESULT_LINE} $?; /run/busybox reboot -f"

    (root := scratch / "root").mkdir()
    for name in ("dev", "proc", "root"):
        (root / name).mkdir()
    shutil.copy(linux / "usr/bin/busybox", root)
    modules = kernel.unpack_modules(linux / "usr/lib/modules", _MODULES, root)
    (root / "init").write_text(_INIT.format(modules=" ".join(modules), script=shlex.quote(script)))
    (root / "init").chmod(0o755)
    (scratch / "initramfs").write_bytes(kernel.pack_initramfs(root))
    kernel.build_kernel(next(linux.glob("boot/vmlinuz-*")), scratch / "kernel")
    with (scratch / "disk").open("wb") as disk:
        disk.truncate(32 * 2**30)
    subprocess.run(
        ["mkfs.btrfs", "--quiet", "--metadata=single", scratch / "disk"], check=True, capture_output=True
    )


def _command(qemu):
    libraries, program = qemu / "usr/lib/x86_64-linux-gnu", qemu / "usr/bin/qemu-system-x86_64"
    clock, counter_mhz = (), hardware.timestamp_counter_mhz()
    # QEMU delivers an interrupt that KVM injects a second time if its processor is disturbed just then.
    # A second processor does that at times, and a clock that counts instructions does it all the time.
    if patched_qemu := os.environ.get("SPACE_TESTS_QEMU"):
        program, clock, counter_mhz = patched_qemu, ("-icount", "shift=1,sleep=on"), 1000
    return [
        libraries / "ld-linux-x86-64.so.2",
        "--library-path",
        libraries,
        program,
        "-L",
        qemu / "usr/share/qemu",
        "-L",
        qemu / "usr/share/seabios",
        *shlex.split(f"""
            -nodefaults -no-user-config -no-reboot -display none -serial stdio
            -machine q35 -accel tcg -cpu {board.board().emulated_cpu} -smp 1 -m 6G
        """),
        *clock,
        *board.booting((*_KERNEL_ARGUMENTS, f"tsc_early_khz={counter_mhz * 1000}")),
        *shlex.split("""
            -fsdev local,id=host,path=/,security_model=none,readonly=on,multidevs=remap
            -device virtio-9p-pci,fsdev=host,mount_tag=host
            -drive id=scratch,file=disk,format=raw,if=none,cache=unsafe
            -device virtio-blk-pci,drive=scratch
        """),
    ]
