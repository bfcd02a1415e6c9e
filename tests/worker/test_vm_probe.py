"""Set-up's test of a VMM. A shell stands in for one that fails at each step."""

import asyncio

import pytest

from space.images.kernel import PROBE_REPLY
from space.model.errors import HostError
from space.worker.runtimes import vm_probe
from space.worker.runtimes.probes import TooSlow

BOOTS = f"echo '{PROBE_REPLY}'; sleep 3600"
OBEYS = 'read -r line; eval "$(echo "$line" | sed s,/busybox,,)"'
ECHOES = 'read -r line; echo "$line"'


async def done():
    pass


async def refused():
    raise HostError("it refused")


async def never():
    await asyncio.Event().wait()


def probe(booting=BOOTS, save=done, restoring=OBEYS, load=done, timeout_s=240):
    asyncio.run(
        vm_probe.expect_restore(
            booting=vm_probe.Vmm(["sh", "-c", booting]),
            save=save,
            restoring=vm_probe.Vmm(["sh", "-c", restoring]),
            load=load,
            boot_timeout_s=timeout_s,
        )
    )


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"booting": "echo no KVM"}, "did not boot: no KVM"),
        ({"save": refused}, "did not save a snapshot: it refused"),
        ({"load": refused}, "did not restore from its snapshot: it refused"),
        ({"restoring": "echo bad jail >&2", "load": never}, "did not restore from its snapshot: bad jail"),
        ({"restoring": ECHOES}, "did not run a command after a restore"),
        (
            {"restoring": "read -r line; echo Kernel panic - FPU; seq 9"},
            "did not run a command after a restore: Kernel panic - FPU$",
        ),
    ],
)
def test_a_failure_names_its_step_and_its_cause(fault, words):
    probe()
    with pytest.raises(HostError, match=words) as failed:
        probe(**fault)
    assert not isinstance(failed.value, TooSlow)


def test_a_silent_guest_is_given_up():
    with pytest.raises(TooSlow, match="did not boot within"):
        probe(booting="sleep 3600", timeout_s=0.1)
