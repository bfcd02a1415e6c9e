"""The log that E2B's command line reads, over plain HTTP."""

import asyncio
import json
import random
from datetime import datetime
from types import SimpleNamespace

from space.api.e2b.management import logs
from space.api.e2b.management.logs import LogLine, page_of
from space.model.errors import NotFound
from space.rpc.agent.history import OutputPiece
from tests.harness.e2b_box import Box
from tests.harness.waiting import eventually


def test_a_follower_gets_each_line_once_and_in_order():
    rng = random.Random(1)
    for _ in range(200):
        times = [at for at in range(30) for _ in range(rng.randrange(4))] + [
            10**12
        ]  # The last is a guest's lie.
        lines = [LogLine(at, "info", "process", str(number)) for number, at in enumerate(times)]
        seen, start_ms, limit = [], 0, rng.randint(3, 9)
        for now_ms in range(0, 200, rng.randint(1, 5)):
            # Of the present millisecond, only some lines exist yet.
            existing = [line for line in lines if line.at_ms != now_ms or rng.random() < 0.5]
            page = page_of(existing, start_ms, now_ms, limit)
            assert len(page) <= limit
            seen += page
            start_ms = page[-1].at_ms + 1 if page else start_ms
        assert seen == lines[:-1]


def test_the_log_has_commands_as_text_and_needs_a_member(server):
    box = Box(server)
    box.native.run(r"printf 'é\n\033[2J\302\233'")
    path = f"/sandboxes/{box.id}/logs"

    def find_end():
        return [each for each in server.http.get(path).json()["logs"] if "Process ended" in each["line"]]

    [end] = eventually(find_end, "the command's end")
    assert json.loads(end["line"])["stdout"] == "é\n\\x1b[2J\\x9b"
    after_ms = round(datetime.fromisoformat(end["timestamp"]).timestamp() * 1000) + 1
    assert end not in server.http.get(path, params={"start": after_ms}).json()["logs"]
    [first] = server.http.get(path, params={"limit": 1}).json()["logEntries"]
    assert first["message"] == "Sandbox is creating"

    reader = server.http.post("/v1/api-keys", json={"name": "log-reader", "role": "read-only"}).json()
    assert server.http_with(reader["key"]).get(path).status_code == 403


def test_a_command_that_the_history_has_dropped_costs_no_other_its_output():
    class Commands:
        async def get(self, sandbox, process_id, offset, wait_s):
            if process_id == "dropped":
                raise NotFound("it ended long ago")
            return SimpleNamespace(output=[OutputPiece("stdout", 0, b"kept")])

    lines = [LogLine(0, "info", "process", "Process ended", output_of=name) for name in ("dropped", "kept")]
    asyncio.run(logs._add_output(Commands(), None, lines))
    assert [line.fields for line in lines] == [{}, {"stdout": "kept"}]
