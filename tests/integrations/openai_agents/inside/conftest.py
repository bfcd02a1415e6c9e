import uuid

import pytest

from space import Client
from space.integrations.openai_agents import SpaceSandboxClient, SpaceSandboxClientOptions


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def client():
    return SpaceSandboxClient()


@pytest.fixture
def space():
    with Client() as client:
        yield client


@pytest.fixture
def label():
    return {"test": uuid.uuid4().hex}


@pytest.fixture
def options(space, label):
    """Makes options. The test fails if it leaves a sandbox that was made with them."""
    yield lambda **options: SpaceSandboxClientOptions(metadata=label, **options)
    assert space.delete_many(metadata=label) == []
