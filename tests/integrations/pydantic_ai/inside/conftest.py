import pytest

from space.integrations.pydantic_ai import SpaceSandbox


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def space(anyio_backend):
    # Not root, or the suite would skip its test of permissions.
    async with SpaceSandbox(user="user") as capability:
        yield capability
