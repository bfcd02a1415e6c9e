"""What containers need of a guest's kernel, and what a sandbox without them is spared."""

import warnings

import pytest

from tests.harness.waiting import eventually

_MOUNTS_OVERLAY = """
cd "$(mktemp -d)" && mkdir lower upper work both && touch lower/a upper/b
mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay both && ls both
"""
_FUSE_SERVER_THAT_WAITS = """
import ctypes, errno, os, struct, time
fuse = os.open("/dev/fuse", os.O_RDWR)
options = b"fd=%d,rootmode=40000,user_id=0,group_id=0" % fuse
assert ctypes.CDLL(None).mount(b"waits", b"/mnt", b"fuse", 0, options) == 0
def reply(request, error, body=b""):
    os.write(fuse, struct.pack("Ii", 16 + len(body), -error) + request[8:16] + body)
reply(os.read(fuse, 2**18), 0, struct.pack("II16x", 7, 22))
print("mounted", flush=True)
request = os.read(fuse, 2**18)
print("asked", flush=True)
while not os.path.exists("/go"):
    time.sleep(0.1)
reply(request, errno.EDOM)
"""


def test_a_module_is_loaded_when_it_is_needed(virtual_machine):
    def loaded():
        return {line.split()[0] for line in virtual_machine.run("cat /proc/modules").stdout.splitlines()}

    assert not loaded() & {"overlay", "bridge", "veth", "tun", "nf_tables"}
    assert virtual_machine.run(_MOUNTS_OVERLAY).check().stdout == "a\nb\n"
    virtual_machine.run("true </dev/fuse && true </dev/net/tun", user="user").check()
    assert loaded() & {"overlay", "bridge", "tun"} == {"overlay", "tun"}


@pytest.mark.exhaustive
def test_a_process_that_waits_for_a_fuse_server_comes_through_a_suspend(virtual_machine):
    sandbox = virtual_machine
    server = sandbox.spawn(["python3", "-c", _FUSE_SERVER_THAT_WAITS])
    eventually(lambda: "mounted" in server.output().stdout, "the mount")
    client = sandbox.spawn("cat /mnt/file")
    eventually(lambda: "asked" in server.output().stdout, "the request")
    sandbox.suspend()
    sandbox.wake()
    sandbox.files.write("/go", "")
    assert "Numerical argument out of domain" in client.wait().stderr


def test_a_snapshot_has_a_bridge_or_says_that_it_has_only_files(create, runtime):
    parent = create()
    parent.run("ip link add mine type bridge && echo kept >/note").check()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        [child] = parent.fork()
    has_warned = any("network devices of its own" in str(each.message) for each in caught)
    assert has_warned == (runtime == "gvisor")
    assert child.run("cat /note; grep -c mine /proc/net/dev").stdout == f"kept\n{int(not has_warned)}\n"
    parent.run("ip link delete mine").check()


def test_root_under_gvisor_has_neither_raw_sockets_nor_mounts(sandbox, runtime):
    if runtime != "gvisor":
        pytest.skip("root has all capabilities in a virtual machine")
    capabilities = int(sandbox.run("awk '/^CapBnd/ {print $2}' /proc/self/status").check().stdout, 16)
    net_admin, net_raw, sys_admin = 12, 13, 21
    assert [capabilities >> bit & 1 for bit in (net_admin, net_raw, sys_admin)] == [1, 0, 0]
