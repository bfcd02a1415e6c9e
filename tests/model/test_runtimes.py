import pytest

from space.model.errors import FailedPrecondition, InvalidRequest
from space.model.runtimes import AvailableRuntimes, Isolation, RuntimeInfo

GVISOR = RuntimeInfo("gvisor", Isolation.USERSPACE_KERNEL, "sha256:a")
QEMU = RuntimeInfo("qemu", Isolation.EMULATED_VM, "sha256:b")
AVAILABLE = AvailableRuntimes([GVISOR, QEMU], {"firecracker": "KVM does not work"})


@pytest.mark.parametrize(
    ("asked", "info"), [(None, GVISOR), ("auto", GVISOR), ("gv", GVISOR), (" QEMU ", QEMU)]
)
def test_a_request_gets_what_it_names(asked, info):
    assert AVAILABLE.choose(asked, {}) == info


@pytest.mark.parametrize(("asked", "why"), [("fc", "KVM does not work"), ("cloud-hypervisor", "no adapter")])
def test_there_is_no_silent_downgrade(asked, why):
    with pytest.raises(FailedPrecondition, match=why):
        AVAILABLE.choose(asked, {})


def test_an_operator_may_alias_a_runtime():
    assert AVAILABLE.choose("fc", {"firecracker": "qemu"}) == QEMU


@pytest.mark.parametrize("asked", ["docker", ""])
def test_an_unknown_runtime_is_a_bad_request(asked):
    with pytest.raises(InvalidRequest, match="offers gvisor, qemu"):
        AVAILABLE.choose(asked, {})


def test_the_operators_choice_becomes_the_default():
    assert AVAILABLE.preferring("qemu", {}).usable == [QEMU, GVISOR]
    assert AVAILABLE.preferring("qemu", {}).choose("auto", {}) == QEMU


@pytest.mark.parametrize(("asked", "aliases"), [(None, {}), ("auto", {}), ("fc", {"firecracker": "auto"})])
def test_auto_picks_emulation_only_if_the_operator_names_it(asked, aliases):
    assert AvailableRuntimes([QEMU, GVISOR], {}).choose(asked, aliases) == GVISOR
    alone = AvailableRuntimes([QEMU], {"gvisor": "its probe failed"}).preferring("auto", {})
    with pytest.raises(FailedPrecondition, match="only qemu, emulated, which is no security boundary"):
        alone.choose(asked, aliases)
    assert alone.choose("qemu", aliases) == alone.preferring("qemu", {}).choose(asked, aliases) == QEMU


def test_auto_picks_qemu_on_kvm():
    on_kvm = RuntimeInfo("qemu", Isolation.HARDWARE_VM, "sha256:c")
    assert AvailableRuntimes([on_kvm, GVISOR], {}).choose(None, {}) == on_kvm
