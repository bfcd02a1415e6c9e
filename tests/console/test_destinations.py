"""The rules that the console offers, as the server reads them."""

import json
import shutil
import subprocess
from importlib.resources import files

import pytest

from space.model.egress.destinations import Destination

pytestmark = pytest.mark.skipif(not shutil.which("node"), reason="it needs node")


def called(function, argument):
    module = files("space.console").joinpath("sandbox/destinations.js").read_text()
    program = f"{module}\nconsole.log({function}({json.dumps(argument)}));"
    return subprocess.check_output(["node", "--input-type=module"], input=program, text=True).strip()


@pytest.mark.parametrize(
    ("name", "address", "port", "rule"),
    [
        (None, "2001:db8::1", 443, {"ip": "2001:db8::1", "ports": [443]}),
        (None, "192.0.2.1", 22, {"ip": "192.0.2.1", "ports": [22]}),
        ("a.test", "2001:db8::1", 8443, {"domain": "a.test", "ports": [8443]}),
        ("a.test", None, None, {"domain": "a.test"}),
    ],
)
def test_allowing_a_denied_host_makes_a_rule_for_just_that(name, address, port, rule):
    host = called("hostOf", {"name": name, "address": address, "port": port})
    assert Destination.model_validate(host).model_dump() == rule
    assert called("textOf", rule) == host
