import json
from dataclasses import asdict
from pathlib import Path

import httpx
import pytest

from space.host import doctor, kvm_advice
from space.linux import hardware
from space.worker.machines.slot import short_path


@pytest.mark.firecracker
def test_a_restored_machine_has_the_operators_rate_limits(server):
    if why := server.runtimes().unavailable.get("firecracker"):
        pytest.skip(f"`bin/test -m firecracker` with SPACE_FIRECRACKER_DIR set runs it; here {why}")
    directory, _ = server.machine(server.client.create(runtime="firecracker"))
    with (
        short_path(directory / "jail/api") as socket,
        httpx.Client(transport=httpx.HTTPTransport(uds=socket)) as api,
    ):
        config = api.get("http://localhost/vm/config").json()
    [link] = config["network-interfaces"]
    limiters = [
        link["rx_rate_limiter"],
        link["tx_rate_limiter"],
        *(drive["rate_limiter"] for drive in config["drives"]),
    ]
    assert [limiter["bandwidth"]["size"] for limiter in limiters] == [1000 * 2**20] * 4
    assert [limiter["ops"]["size"] for limiter in limiters[2:]] == [50_000] * 2


@pytest.mark.firecracker
def test_doctor_holds_a_host_with_kvm_against_firecrackers_advice(server):
    if why := server.runtimes().unavailable.get("firecracker"):
        pytest.skip(f"`bin/test -m firecracker` with SPACE_FIRECRACKER_DIR set runs it; here {why}")
    found = json.loads(server.cli("doctor", "--json", check=False).stdout)
    host = kvm_advice.Host(Path("/"), hardware.architecture(), server.installation.data_dir)
    assert [each for each in map(asdict, doctor.kvm_host(host)) if each not in found] == []
