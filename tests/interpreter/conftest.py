import httpx
import pytest

from space.model.template import INTERPRETER_PORT, INTERPRETER_TEMPLATE
from tests.harness.waiting import WAIT_TIMEOUT_S


@pytest.fixture(scope="module")
def create(builder):
    return lambda **options: builder.client.create(INTERPRETER_TEMPLATE, **options)


@pytest.fixture(scope="module")
def sandbox(create):
    with create(env={"MINE": "sandbox's"}) as made:
        yield made


@pytest.fixture
def direct(sandbox):
    """The guest's own server, as E2B's SDKs see it."""
    with (
        sandbox.ports.forward(INTERPRETER_PORT) as forward,
        httpx.Client(base_url=forward.url, timeout=WAIT_TIMEOUT_S, trust_env=False) as client,
    ):
        yield client
