import json
from dataclasses import replace
from pathlib import Path

import pytest

from space.model.environment import (
    Environment,
    HostCapabilities,
    UnauthorizedEnvironment,
    UndecodableEnvironment,
)
from space.model.runtimes import Isolation
from space.worker.runtimes.firecracker import Firecracker

GOLDEN = Path(__file__).with_name("golden")
STORED = (GOLDEN / "environment-1.json").read_bytes().strip()
ENVIRONMENT = Environment.decode(STORED)
STORED_2 = (GOLDEN / "environment-2.json").read_bytes().strip()
ENVIRONMENT_2 = Environment.decode(STORED_2)
NODE = HostCapabilities(
    platform=ENVIRONMENT.host,
    cpu_features=frozenset({"avx2", "sse2", "vmx"}),
    snapshot_host=ENVIRONMENT_2.snapshot.host,
    min_isolation=Isolation.HARDWARE_VM,
    snapshot_formats={"firecracker": Firecracker.snapshot_formats},
)


def changed(path, value):
    document = inner = json.loads(STORED)
    *parents, name = path.split(".")
    for parent in parents:
        inner = inner[parent]
    inner[name] = value
    return json.dumps(document).encode()


def without_prose(schema):
    if not isinstance(schema, dict):
        return schema
    return {
        name: without_prose(part) for name, part in schema.items() if name not in ("title", "description")
    }


def test_the_fields_change_only_with_a_new_schema_version():
    """If this fails, add schema 3 beside the others. Never edit a golden file: snapshots depend on it."""
    assert without_prose(Environment.model_json_schema()) == json.loads(
        (GOLDEN / "schema-2.json").read_text()
    )


def test_schema_2_only_adds_the_snapshots_host():
    schema = json.loads((GOLDEN / "schema-2.json").read_text())
    del schema["$defs"]["SnapshotHost"], schema["$defs"]["SnapshotProfile"]["properties"]["host"]
    schema["properties"]["schema_version"] = {"const": 1, "type": "integer"}
    assert schema == json.loads((GOLDEN / "schema-1.json").read_text())
    assert ENVIRONMENT_2.encode() == STORED_2
    with pytest.raises(UndecodableEnvironment, match="schema_version 1 has none"):
        Environment.decode(STORED_2.replace(b'"schema_version":2', b'"schema_version":1'))


def test_an_environment_is_named_by_the_sha256_of_its_canonical_form():
    assert ENVIRONMENT.encode() == STORED
    assert ENVIRONMENT.digest == "sha256:f4600077d8109fdab4cd9ce1ef0df036b1bdb29e2b00b5bf5e7418be90f7bc97"
    assert Environment.decode(json.dumps(json.loads(STORED), indent=4).encode()).digest == ENVIRONMENT.digest


def test_each_host_platform_is_another_identity():
    assert (
        len({Environment.decode(changed("host.os", name)).digest for name in ("linux", "windows", "macos")})
        == 3
    )


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("schema_version", 2),
        ("schema_version", 3),
        ("gpu", "a"),
        ("boot.firmware", None),
        ("host.os", "plan9"),
        ("boot.kernel", "vmlinux"),
    ],
)
def test_what_is_unknown_is_refused_by_name(path, value):
    with pytest.raises(UndecodableEnvironment, match=path):
        Environment.decode(changed(path, value))


@pytest.mark.parametrize(
    ("path", "value", "why"),
    [
        ("host.os", "macos", "for a macos host"),
        ("host.architecture", "aarch64", "on aarch64"),
        ("guest.os", "windows", "no adapter for a windows guest"),
        ("runtime.name", "qemu", "qemu is not enabled"),
        ("snapshot.format", "8.0.0", "snapshot format 8.0.0"),
        ("snapshot.cpu_features", ["avx512f", "sse2"], "lacks avx512f$"),
        ("isolation", "userspace-kernel", "min_isolation is hardware-vm"),
    ],
)
def test_a_node_runs_only_what_it_may(path, value, why):
    NODE.authorize(ENVIRONMENT)
    with pytest.raises(UnauthorizedEnvironment, match=why):
        NODE.authorize(Environment.decode(changed(path, value)))


@pytest.mark.parametrize(
    "other",
    [
        {"cpu_vendor": "AuthenticAMD"},
        {"cpu_model": "family 6 model 85 stepping 4"},
        {"kernel": "6.1"},
        {"kernel": "6.18"},
    ],
)
def test_a_snapshot_needs_its_own_kind_of_host_unless_it_was_stored_without_one(other):
    NODE.authorize(ENVIRONMENT_2)
    node = replace(NODE, snapshot_host=NODE.snapshot_host.model_copy(update=other))
    [value] = other.values()
    with pytest.raises(UnauthorizedEnvironment, match=f"need Linux 6.12 .* this is .*{value}.*`space start`"):
        node.authorize(ENVIRONMENT_2)
    node.authorize(ENVIRONMENT)


def test_stronger_isolation_than_the_least_is_accepted():
    node = replace(NODE, min_isolation=Isolation.USERSPACE_KERNEL)
    node.authorize(ENVIRONMENT)
    with pytest.raises(UnauthorizedEnvironment):
        node.authorize(Environment.decode(changed("isolation", "emulated-vm")))
