"""An evaluation's first minute: a create for each of many new images, all at once."""

import asyncio

import pytest

from space import AsyncClient
from tests.harness.images import busybox_layer
from tests.harness.mock_registry import mock_registry
from tests.harness.oci import image, layer

# A hundred boots take a few minutes, and far longer on a busy machine.
pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(1800)]

COUNT = 100


def test_a_hundred_creates_on_distinct_images_all_succeed_under_default_settings(own_server):
    async def task(client, name):
        async with await client.create(image=name, on_build_log=lambda line: None) as sandbox:
            return (await sandbox.run(["cat", "/which"])).stdout

    async def run_all(names):
        async with AsyncClient(own_server.url, own_server.api_key) as client:
            return await asyncio.gather(*(task(client, name) for name in names))

    with mock_registry() as registry:
        own_server.configure(runtimes="gvisor", trusted_registries=registry.host)
        own_server.up()
        base, numbers = busybox_layer(own_server, "sh", "cat"), list(map(str, range(COUNT)))
        for number in numbers:
            registry.serve(number, *image([base, layer(("which", number))], {}))
        assert asyncio.run(run_all([f"{registry.host}/{number}" for number in numbers])) == numbers
