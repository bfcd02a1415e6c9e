"""What containers need of a guest's kernel, and what a sandbox without them is spared."""

import warnings

import pytest

_MOUNTS_OVERLAY = """
cd "$(mktemp -d)" && mkdir lower upper work both && touch lower/a upper/b
mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay both && ls both
"""


def test_a_module_is_loaded_when_it_is_needed(virtual_machine):
    def loaded():
        return {line.split()[0] for line in virtual_machine.run("cat /proc/modules").stdout.splitlines()}

    assert not loaded() & {"overlay", "bridge", "veth", "tun", "nf_tables"}
    assert virtual_machine.run(_MOUNTS_OVERLAY).check().stdout == "a\nb\n"
    virtual_machine.run("true </dev/fuse && true </dev/net/tun", user="user").check()
    assert loaded() & {"overlay", "bridge", "tun"} == {"overlay", "tun"}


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
