"""The contract suite: every test here runs on every runtime."""

import pytest

from space.model.runtimes import Isolation


@pytest.fixture(
    scope="session", params=["gvisor", "qemu", pytest.param("firecracker", marks=pytest.mark.firecracker)]
)
def runtime(request, shared_server):
    if request.param == "firecracker" and (why := shared_server.menu().unavailable.get("firecracker")):
        pytest.skip(f"`bin/test -m firecracker` with SPACE_FIRECRACKER_DIR set runs it; here {why}")
    return request.param


@pytest.fixture
def create(server, runtime):
    return lambda **options: server.client.create(runtime=runtime, **options)


@pytest.fixture(scope="module")
def sandbox(shared_server, runtime):
    with shared_server.client.create(runtime=runtime) as created:
        yield created


@pytest.fixture
def virtual_machine(server, runtime, create):
    if server.menu().choose(runtime, {}).isolation == Isolation.USERSPACE_KERNEL:
        pytest.skip("only a virtual machine has a Linux kernel of its own")
    return create()
