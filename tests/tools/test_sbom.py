import json
import re

from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from tools import ROOT, locks


def bill(server, subject):
    """Its components by reference, and what each depends on."""
    text = server.cli(subject, program=[ROOT / "bin/sbom"]).stdout
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    bom = json.loads(text)
    components = {each["bom-ref"]: each for each in [bom["metadata"]["component"], *bom["components"]]}
    return {
        components[each["ref"]]["name"]: [components[ref] for ref in each["dependsOn"]]
        for each in bom["dependencies"]
        if "dependsOn" in each
    }


def test_the_packages_bill_has_all_that_is_locked(server):
    needs = bill(server, "package")
    needed = {each["name"]: each for components in needs.values() for each in components}
    assert {name: each["version"] for name, each in needed.items()} == locks.versions(locks.RUNTIME)
    assert needed["starlette"] in needs["fastapi"]
    assert needed["starlette"]["licenses"] == [{"expression": "BSD-3-Clause"}]


def test_the_guests_bill_is_what_a_guest_has(server):
    needs = bill(server, "guest")
    system, base = ({each["name"]: each["version"] for each in needs[n]} for n in ("system", "template-base"))
    with server.client.create() as sandbox:
        installed = sandbox.run(["dpkg-query", "-Wf", "${Package} ${Version}\n"]).check().stdout
        busybox = sandbox.run("/.space/bin/busybox 2>&1").stdout
    assert base == dict(line.split() for line in installed.splitlines())
    assert f"(Debian {system['busybox']}" in busybox
    assert any(re.fullmatch("linux(-signed-.*)?", name) for name in system)
