"""A spec's first sandbox boots with no base snapshot, and its users can tell no difference."""

import os
from contextlib import suppress
from pathlib import Path

import pytest

from space.model.ids import hostname_of
from tests.harness.images import busybox_layer, load
from tests.harness.oci import oci_archive

FACTS = "pwd; id -u; nproc; cat /etc/resolv.conf /etc/ssl/certs/ca-certificates.crt; grep Total /proc/meminfo"
NAMES = "hostname; cat /etc/hostname; grep -c $(hostname) /etc/hosts"


def start(server, template, **resources):
    """Returns a new sandbox, and how it was started."""
    body = {"template": template, "resources": resources}
    accepted = server.http.post("/v1/sandboxes", json=body, headers={"Prefer": "wait=200"}).json()
    path = accepted["operation"]["result"]["controller_response"]["start"]
    return server.client.connect(accepted["sandbox_id"]), path


def bases(server):
    return set(server.installation.store_dir.glob("bases/[!.]*"))


@pytest.mark.exhaustive
def test_only_the_second_sandbox_of_a_size_makes_a_base_snapshot(server, tmp_path):
    root = busybox_layer(server, "sh", "cat", "grep", "hostname", "id", "nproc", "sleep")
    config = {"config": {"Env": ["PATH=/bin"], "User": "app", "WorkingDir": "/not/there"}}
    load(server, tmp_path, "plain", oci_archive([root], config))
    tried, path = start(server, "plain")
    assert path == "restore"  # The build's trial has made this size's.
    tried.delete()

    before = bases(server)
    first, path = start(server, "plain", memory_mib=300)
    assert (path, bases(server) - before) == ("boot", set())
    second, _ = start(server, "plain", memory_mib=300)
    assert len(bases(server) - before) == 1
    with first, second:
        facts = first.run(FACTS).check().stdout
        assert facts == second.run(FACTS).check().stdout
        assert facts.startswith("/not/there\n1234\n1\n")
        assert server.installation.certificate() in facts
        cores = os.sched_getaffinity(server.pid("worker"))
        kernel = [pid for pid in server.machine(first)[1].pids() if _is_kernel(pid)]
        assert [os.sched_getaffinity(pid) for pid in kernel] == [cores]

        pid = first.run("echo kept >/tmp/file; sleep 1000 >/dev/null 2>&1 & echo $!").stdout.strip()
        server.kill("worker")
        [child] = first.fork(1)
        first.suspend()
        first.wake()
        with child:
            for sandbox in (first, child):
                assert sandbox.run(f"kill -0 {pid} && cat /tmp/file").stdout == "kept\n"
                name, in_file, in_hosts = sandbox.run(NAMES).stdout.split()
                assert (name, in_file, in_hosts) == (hostname_of(sandbox.id), name, "1")


def _is_kernel(pid):
    with suppress(OSError):  # A command's process may be ending.
        return Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"runsc-sandbox\0")
    return False
