"""Facts about the host, read from the kernel and not from Space."""

from contextlib import suppress
from pathlib import Path

_GONE = (FileNotFoundError, ProcessLookupError, PermissionError)
_ESTABLISHED = "01"


def status(pid):
    """The fields of /proc/PID/status, each split into words."""
    lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


def is_alive(pid):
    with suppress(*_GONE):
        return status(pid)["State"][0] != "Z"
    return False


def processes_that_mention(*texts):
    """Command lines by pid, of the processes whose arguments, variables or cgroups hold any of these."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(*_GONE):
            parts = [(process / name).read_bytes() for name in ("cmdline", "environ", "cgroup")]
            if parts[0] and any(str(text).encode() in part for text in texts for part in parts):
                found[int(process.name)] = parts[0].replace(b"\0", b" ").decode(errors="replace")
    return found


def descriptors(pid):
    """What each of its open descriptors points at."""
    targets = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(*_GONE):
            targets.append(str(link.readlink()))
    return targets


def tcp_connections(pid):
    """The local and the remote port of each one that it has established, over IPv4."""
    held = set(descriptors(pid))
    rows = (line.split() for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:])
    return [
        (int(row[1][-4:], 16), int(row[2][-4:], 16))
        for row in rows
        if row[3] == _ESTABLISHED and f"socket:[{row[9]}]" in held
    ]


def mounts_under(directory):
    return [line for line in Path("/proc/self/mountinfo").read_text().splitlines() if str(directory) in line]


def loop_devices_under(directory):
    backing = []
    for path in Path("/sys/block").glob("loop*/loop/backing_file"):
        with suppress(OSError):
            backing.append(path.read_text())
    return [name for name in backing if name.startswith(str(directory))]


def resident_mib(pid, field="VmRSS"):
    return int(status(pid)[field][0]) / 1024


def reset_peak_memory(pid):
    """VmHWM starts again from what it holds now."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def children(pid):
    return [
        int(child)
        for task in Path(f"/proc/{pid}/task").iterdir()
        for child in (task / "children").read_text().split()
    ]


def mappings(pid):
    """Each one's `name`, and its sizes in KiB."""
    found = []
    for line in Path(f"/proc/{pid}/smaps").read_text(errors="replace").splitlines():
        field, *words = line.split()
        if not field.endswith(":"):
            found.append({"name": " ".join(words[4:])})
        elif words[-1:] == ["kB"]:
            found[-1][field[:-1]] = int(words[0])
    return found
