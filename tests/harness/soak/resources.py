"""The host's resources that an installation uses, as the kernel reports them."""

import json
from collections import Counter
from contextlib import suppress

from tests.harness import host

_FOLDERS = ("snapshots", "pending", "chunks")


def _services(server):
    return [*map(server.pid, ("api", "worker", "gateway")), *host.children(server.pid("gateway"))]


def _live_machines(server):
    for group in server.cgroup.children():
        with suppress(FileNotFoundError):
            record = server.installation.store_dir / "machines" / group.name / "machine.json"
            if (owner := json.loads(record.read_text())["sandbox_id"]) and group.pids():
                yield owner, group.name


def live_copies(server):
    """How many machines with processes each sandbox has."""
    # Only those seen twice were alive together: a look at them all takes a moment.
    return Counter(owner for owner, _ in set(_live_machines(server)) & set(_live_machines(server)))


def cgroup_of(server, sandbox_id):
    return server.cgroup.child(dict(_live_machines(server))[sandbox_id])


def counted(server, objects):
    """The counts that must be back at their first values once no sandbox is left."""
    data_dir, store = server.installation.data_dir, server.installation.store_dir
    held = [name for pid in _services(server) for name in host.descriptors(pid)]
    found = host.processes_that_mention(f"{data_dir}\0", f"{data_dir}/", server.installation.id)
    return {
        # PostgreSQL has a process, and the api a socket, for each connection that the pool happens to hold.
        "processes": sum(not command.startswith("postgres:") for command in found.values()),
        "namespaces": sum(name.startswith("net:") for name in held),
        "mounts": len(host.mounts_under(data_dir)),
        "cgroups": len(server.cgroup.children()),
        **{f"{folder} in the object store": objects.count(folder) for folder in _FOLDERS},
        "entries in the store": sum(
            len(list(store.glob(f"{each}/*"))) for each in ("machines", "scratch", "snapshots")
        ),
    }


def measured(server, objects):
    """The amounts that may grow a little."""
    pids, store = _services(server), server.installation.store_dir
    connections = [ports for pid in pids for ports in host.tcp_connections(pid)]
    to_the_store = sum(remote == objects.port for _, remote in connections)
    kept_by_clients = sum(local == server.http.base_url.port for local, _ in connections)
    return {
        "connections to the object store": to_the_store,
        "other descriptors": sum(len(host.descriptors(pid)) for pid in pids) - to_the_store - kept_by_clients,
        "memory, MiB": round(sum(host.resident_mib(pid, "RssAnon") for pid in pids)),
        "disk, MiB": sum(path.lstat().st_blocks for path in store.rglob("*")) // 2048,
    }
