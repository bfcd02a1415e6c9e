import asyncio
from types import SimpleNamespace

import pytest

from space.builds.log import BuildLog
from space.model.errors import ServiceUnavailable


@pytest.mark.parametrize("was_committed", [True, False])
@pytest.mark.parametrize("failure", [ServiceUnavailable("away"), asyncio.CancelledError()], ids=repr)
def test_a_follower_gets_each_line_once_after_an_unanswered_write(failure, was_committed):
    followed, failures = {}, [failure]

    async def write_log(build_id, sequence, text):
        if text and (was_committed or not failures):
            followed.setdefault(sequence, text)  # A follower never reads an entry again.
        if failures:
            raise failures.pop()
        return True

    async def build():
        log = BuildLog(SimpleNamespace(append_log=write_log), "build")
        log.note("before")
        with pytest.raises(type(failure)):
            await log.write()
        log.note("after")
        assert await log.write()
        assert "".join(followed.values()) == "before\nafter\n"
        assert await log.write()

    asyncio.run(build())
    assert "".join(followed.values()) == "before\nafter\n"
