"""Reports what works on this host, and how to fix the rest. It changes nothing."""

import asyncio
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from space.host import group, kvm_advice, packages, postgres, private, server, services
from space.host.setup import current_catalog
from space.images.catalog import Environments
from space.installation import Installation
from space.linux import hardware
from space.linux.cgroups import Cgroup
from space.model.errors import SpaceError
from space.model.limits import MIB
from space.model.runtimes import Isolation
from space.rpc.worker.calls import GetDiskUsage
from space.rpc.worker.client import WorkerClient
from space.settings import Settings, load_settings
from space.telemetry.logs import last_line
from space.worker.node import reservations
from space.worker.node.memory_meter import default_capacity_mib
from space.worker.runtimes.registry import known_runtimes

_RECOMMENDED_DISK_MIB = 4096


@dataclass(frozen=True)
class Finding:
    check: str
    level: Literal["ok", "note", "problem"]
    text: str


def run_checks() -> list[Finding]:
    """For a private server, it enters the user namespace, and so needs a process with one thread."""
    findings: list[Finding] = []
    if (installation := Installation.configured()).is_private:
        try:
            private.enter(installation)
        except SpaceError as error:
            return [Finding("rootless", "problem", error.message)]
        checks = [_rootless, _packages, _capacity, _disk, _runtimes, _database, _server]
    elif os.geteuid() == 0:
        checks = [_packages, _devices, _cgroups, _capacity, _disk, _runtimes, _database, _server, _group]
    else:
        return [_as_member(installation)]
    settings = load_settings()
    for check in checks:
        try:
            findings += check(settings)
        except SpaceError as error:
            text = f"{error.message}. {error.details.get('hint', '')}".strip()
            findings.append(Finding(check.__name__.strip("_"), "problem", text))
    return findings


def _as_member(installation: Installation) -> Finding:
    rest = "`sudo space doctor` checks the host"
    if not installation.is_up():
        return Finding("server", "problem", f"root's is not up; `sudo space up` starts it, and {rest}")
    if not os.access(installation.group_key_file, os.R_OK):
        return Finding("server", "problem", f"root's is up, but not for any group of yours; {rest}")
    url = installation.url_file.read_text()
    return Finding("server", "ok", f"root's is up at {url}, and you use it through your group; {rest}")


def _rootless(settings: Settings) -> Iterator[Finding]:
    private.check(settings)
    yield Finding("rootless", "ok", f"user namespaces work; your own server is in {settings.data_dir}")
    for subject, text in private.DIFFERENCES.items():
        yield Finding(subject, "note", text)


def _group(settings: Settings) -> Iterator[Finding]:
    if settings.installation.group_key_file.exists():
        yield Finding(
            "group",
            "note",
            f"members of {settings.installation.group_key_file.group()} can use the default project's "
            "sandboxes, with their live directories, and its volumes and secrets",
        )
    elif refusal := group.refusal(settings):
        yield Finding("group", "note", refusal)


def _packages(settings: Settings) -> Iterator[Finding]:
    if not (missing := packages.missing(settings)):
        yield Finding("packages", "ok", "all installed")
    elif settings.installation.is_private:
        yield Finding("packages", "problem", packages.request_for(missing))
    else:
        yield Finding("packages", "problem", f"missing {' '.join(missing)}; `space setup` installs them")


def _devices(settings: Settings) -> Iterator[Finding]:
    for device, module in (("/dev/net/tun", "tun"), ("/dev/loop-control", "loop")):
        if Path(device).exists():
            yield Finding(module, "ok", f"{device} exists")
        else:
            yield Finding(module, "problem", f"{device} is missing; try `modprobe {module}`")
    if "btrfs" not in Path("/proc/filesystems").read_text():
        yield Finding(
            "btrfs", "note", "not loaded; the kernel needs it unless the data directory can clone files"
        )


def _cgroups(settings: Settings) -> Iterator[Finding]:
    parent = Cgroup.parent_for_us()
    yield Finding("cgroups", "ok", f"{'v2' if parent.is_v2 else 'v1'}, with memory, cpu and pids")


def _capacity(settings: Settings) -> Iterator[Finding]:
    memory_mib = settings.memory_capacity_mib or default_capacity_mib(
        reservations.cgroup_for(settings.installation)
    )
    yield Finding("capacity", "ok", f"{hardware.cores()} cores and {memory_mib} MiB of memory for sandboxes")


def _disk(settings: Settings) -> Iterator[Finding]:
    existing = next(
        path for path in (settings.data_dir, *settings.data_dir.parents) if os.access(path, os.F_OK)
    )
    free_mib = shutil.disk_usage(existing).free // MIB
    text = f"{free_mib} MiB free for {settings.data_dir}"
    if free_mib < settings.disk_reserve_mib + _RECOMMENDED_DISK_MIB:
        yield Finding(
            "disk", "problem", f"only {text}; free some, or choose another place with SPACE_DATA_DIR"
        )
    else:
        yield Finding("disk", "ok", text)


def _runtimes(settings: Settings) -> Iterator[Finding]:
    if not (catalog := current_catalog(settings)):
        yield Finding("set-up", "problem", "missing or out of date; run `space setup`")
        return
    environments = list(map(Environments(settings.installation.environments_dir).get, catalog.environments))
    for environment in environments:
        runtime, isolation = environment.runtime, environment.isolation
        level: Literal["ok", "note"] = "note" if isolation is Isolation.EMULATED_VM else "ok"
        yield Finding(
            "runtime", level, f"{runtime.name} {runtime.version}, {isolation}: {isolation.description}"
        )
        for warning in known_runtimes()[0][runtime.name](environment, settings).advice():
            yield Finding("runtime", "note", warning)
    for note in catalog.notes:
        yield Finding("runtime", "note", note)
    if any(environment.isolation is Isolation.HARDWARE_VM for environment in environments):
        yield from kvm_host(kvm_advice.Host(Path("/"), hardware.architecture(), settings.data_dir))


def kvm_host(host: kvm_advice.Host) -> list[Finding]:
    """Reports the advice as notes, since sandboxes run without it."""
    notes = [
        Finding(each.check, "note", f"{each.risk}; {each.remedy}") for each in kvm_advice.advice_for(host)
    ]
    return notes or [Finding("kvm", "ok", "the host follows Firecracker's advice, as far as can be seen")]


def _database(settings: Settings) -> Iterator[Finding]:
    if not settings.has_own_database:
        yield Finding("database", "ok", "external")
    elif settings.installation.database_dir.exists():
        yield Finding(
            "database", "ok", f"private, run by {postgres.programs_for(settings.installation)}/postgres"
        )


def _disk_use(installation: Installation) -> Finding:
    disk = asyncio.run(WorkerClient(installation.worker_socket).call(GetDiskUsage()))
    sizes = {kind.replace("_", " "): usage.size_bytes // MIB for kind, usage in disk.kinds.items()}
    listed = "".join(f"; {kind} {size_mib} MiB" for kind, size_mib in sizes.items() if size_mib)
    cached_mib, budget_mib = disk.cached_bytes // MIB, disk.budget_bytes // MIB
    return Finding("disk use", "ok", f"the cache holds {cached_mib} of {budget_mib} MiB{listed}")


def _server(settings: Settings) -> Iterator[Finding]:
    installation = settings.installation
    if not installation.is_up():
        yield Finding("server", "note", "not up; `space up` starts it")
        return
    where = "as a node" if installation.is_joined else f"at {installation.url_file.read_text()}"
    yield Finding("server", "ok", f"up {where}; logs are in {installation.log_dir}")
    if services.running(installation, "relay") and server.is_fenced(installation):
        reason = last_line(log) if (log := installation.log_dir / "relay.log").exists() else ""
        yield Finding("cluster", "problem", f"it has no lease, and is frozen; see {log}. {reason}".strip())
    for name in ("relay" if installation.is_joined else "api", "worker", "gateway"):
        if not services.running(installation, name):
            yield Finding(name, "problem", f"not running; see {installation.log_dir}/{name}.log")
    if server.is_outdated(installation):
        yield Finding("server", "problem", server.OUTDATED)
    else:
        yield _disk_use(installation)
    for pool in server.describe(installation).pools:
        shape = pool.spec.shape
        text = f"{pool.ready} of {pool.size} ready ({shape.vcpu} vCPU, {shape.memory_mib} MiB)"
        yield Finding(
            "pool", "note" if pool.problem else "ok", f"{text}: {pool.problem}" if pool.problem else text
        )
