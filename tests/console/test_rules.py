"""The console's search, addresses and wording, without a browser."""

import json
import shutil
import subprocess
from importlib.resources import files

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("node"), reason="it needs node")


def results(module, function, cases):
    source = files("space.console").joinpath(module).read_text()
    program = f"{source}\nconsole.log(JSON.stringify({json.dumps(cases)}.map({function})));"
    return json.loads(subprocess.check_output(["node", "--input-type=module"], input=program, text=True))


def test_a_pair_matches_exactly_and_a_word_anywhere():
    row = [
        ["Web-1", "size=big", None],
        {"team": "ab", "run": 17, "ok": True, "a b": "c d", "url": "x=y", "e": ""},
    ]
    expected = {
        **dict.fromkeys(
            ["", "team=ab", "run=17 ok=true", '"a b"="c d"', "url=x=y", "e=", '"size=big"'], True
        ),
        **dict.fromkeys(["WEB", "eb-1 team=ab", "tea", '"c d"', '"c d'], True),
        **dict.fromkeys(["team=a", "eam=ab", "team=AB", "team=", "run=1", "url=x", "size=big"], False),
        **dict.fromkeys(["web team=a", "null", '"1 size"', "constructor=", "toString"], False),
    }
    found = results("core/search.js", f"(query) => matcher(query)(...{json.dumps(row)})", list(expected))
    assert dict(zip(expected, found, strict=True)) == expected
    assert results("core/search.js", '(query) => matcher(query)(["lr=0.1"])', ["lr=0", "lr=1"]) == [
        True,
        False,
    ]


def test_any_text_comes_back_from_the_address():
    texts = ["a b&c=d?e#f+g", "100%", "%41", "%udcff", "/tmp/a\udcffb", "\ufeffé😀", "a\nb", '"<>`']
    through = """(text) => {
        globalThis.location = new URL(hrefOf("page", { q: text, other: "x" }), "http://localhost/");
        return [currentPath(), param("q"), param("other")];
    }"""
    assert results("core/address.js", through, texts) == [["page", text, "x"] for text in texts]


def test_the_apis_messages_are_reworded():
    cases = {
        ("resources.memory_mib: Input should be less than or equal to 9", "resources.memory_mib"): (
            "Must be at most 9.",
            "Memory (MiB) must be at most 9.",
        ),
        ("hosts: List should have at most 3 items after validation, not 4", "hosts"): (
            "Must have at most 3 items.",
            "Hosts must have at most 3 items.",
        ),
        ("name must not begin with vol_", "name"): (
            "Must not begin with vol_.",
            "Name must not begin with vol_.",
        ),
        ("network_policy.egress.allow, entry 2: not a host", "network_policy.egress.allow"): (
            "Entry 2: not a host.",
            "Not a host.",
        ),
        ("line 3: FROM is missing", "dockerfile"): ("Line 3: FROM is missing.",) * 2,
        ("my.file: no such file", None): ("my.file: no such file.",) * 2,
    }
    found = results("core/wording.js", "(pair) => reworded(...pair)", list(cases))
    assert [(each["beside"], each["alone"]) for each in found] == list(cases.values())
