import pytest

from sdk import Sandbox, unique


@pytest.fixture(scope="module")
def sandbox():
    """For the tests that do not disturb each other."""
    with Sandbox.create(timeout=900, envs={"FROM_SANDBOX": "sandbox", "SHADOWED": "sandbox"}) as created:
        yield created


@pytest.fixture
def create():
    made = []

    def create(*arguments, **options):
        made.append(Sandbox.create(*arguments, **options))
        return made[-1]

    yield create
    for sandbox in made:
        sandbox.kill()


@pytest.fixture
def folder(sandbox):
    path = f"/home/user/{unique('test')}"
    sandbox.files.make_dir(path)
    return path
