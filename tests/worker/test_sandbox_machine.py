import asyncio
from unittest.mock import MagicMock

import pytest

from space.model.errors import Conflict
from space.worker.sandboxes.sandbox_machine import SandboxMachine


@pytest.mark.parametrize(("ended", "error"), [("it was deleted", Conflict), (None, FileNotFoundError)])
def test_a_sync_that_fails_because_the_machine_has_ended_says_so(ended, error):
    machine, runtimes = MagicMock(**{"record.ended": None}), MagicMock()

    async def sync_disk(slot, shape):
        machine.record.ended = ended
        raise FileNotFoundError

    runtimes.get.return_value.sync_disk = sync_disk
    sandbox = SandboxMachine("sandbox", machine, runtimes, None, 10, None, None)
    with pytest.raises(error, match=ended):
        asyncio.run(sandbox.sync_disk())
