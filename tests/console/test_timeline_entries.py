"""How the timeline orders its entries and cleans output, without a browser."""

import json
import shutil
import subprocess
from datetime import UTC, datetime
from importlib.resources import files

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("node"), reason="it needs node")


def evaluated(name, expression, given):
    module = files("space.console").joinpath(f"sandbox/timeline/{name}.js").read_text()
    program = f"{module}\nconst given = {json.dumps(given)};\nconsole.log(JSON.stringify({expression}));"
    return json.loads(subprocess.check_output(["node", "--input-type=module"], input=program, text=True))


def at(second):
    return datetime.fromtimestamp(second, UTC).isoformat()


def process_id(second):
    return f"proc_00000000-{second * 1000:04x}-7000-8000-000000000000"


def test_output_is_about_what_a_terminal_would_leave():
    cases = {
        "\x1b[1;31mred\x1b[0m\r\n": "red\n",
        "10%\r50%\r100%\r\ndone": "100%\ndone",
        "\x1b]0;title\x07$ lx\bs": "$ ls",
        "\x00\x1b": "\x00\x1b",  # The page shows these as escapes.
    }
    assert evaluated("text", "given.map(plainText)", list(cases)) == list(cases.values())


def test_a_character_may_be_split_around_the_other_stream():
    chunks = [["stdout", [0x61, 0xC3]], ["stderr", [0x62]], ["stdout", [0xA9]], ["stdout", [0xFF]]]
    runs = "runsOf(given.map(([stream, bytes]) => ({ stream, bytes: Uint8Array.from(bytes) })))"
    assert [run["text"] for run in evaluated("text", runs, chunks)] == ["a", "b", "é\ufffd"]


def test_entries_are_in_the_servers_order_and_repeats_are_folded():
    def egress(second, name, port, decision="allow"):
        return {"id": second, "at": at(second), "name": name, "port": port, "decision": decision}

    def event(sequence, second, operation_id, **fields):
        return {"sequence": sequence, "created_at": at(second), "operation_id": operation_id, "event": fields}

    given = {
        # The first one's guest has a clock that is behind.
        "commands": [
            {"process_id": process_id(second), "started_at": at(started), "state": "exited", "exit_code": 0}
            for second, started in ((2, 0), (8, 8))
        ],
        "background": [{"pid": 9, "origin_id": process_id(10), "origin_command": ["gone"]}],
        "egress": [
            egress(4, "a.test", None),
            egress(5, "a.test", 22),
            egress(6, "a.test", 443),
            egress(7, "a.test", 443, "deny"),
            egress(9, "a.test", 443),
        ],
        "lifecycle": [
            event(1, 3, None, state="running"),
            event(2, 3, "op", state="succeeded"),
            event(3, 11, None, state="stopped", reason="it crashed"),
        ],
        "operations": [["op", {"created_at": at(1)}]],
    }
    entries = evaluated("entries", "entriesOf({ ...given, operations: new Map(given.operations) })", given)
    assert [entry["at"] // 1000 for entry in entries] == [11, 10, 9, 8, 7, 5, 4, 2, 1]
    assert [entry["at"] // 1000 for entry in entries if entry.get("isProblem")] == [11, 7]
    assert [entry["at"] // 1000 for entry in entries if entry.get("isRunning")] == [10]
    assert [each["id"] for each in entries[6]["events"]] == [4, 6]
