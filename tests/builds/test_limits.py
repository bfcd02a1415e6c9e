import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest

from space.builds.log import BuildLog
from space.model import limits

LINE = b"x" * 1021 + b"\n"  # With its indent, 1 KiB of the log.


@pytest.mark.parametrize(
    ("lines", "kept", "notes"),
    [(1023, 1023, []), (1025, 1024, ["The output exceeds 1 MiB; the rest is left out."])],
)
def test_a_full_log_says_so_and_keeps_only_the_builds_own_words(monkeypatch, lines, kept, notes):
    monkeypatch.setattr(limits, "MAX_BUILD_LOG_BYTES", limits.MIB)
    write_log = mock.AsyncMock()
    log = BuildLog(SimpleNamespace(append_log=write_log), "build")
    for _ in range(lines):
        log.add_output(LINE)
    log.note("Done.")
    asyncio.run(log.write())
    written = write_log.call_args.args[-1].splitlines()
    assert written[kept:] == [*notes, "Done."]
    assert set(written[:kept]) == {f"  {LINE.decode().strip()}"}
