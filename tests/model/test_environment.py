import json
from dataclasses import replace
from pathlib import Path

import pytest

from space.model.environment import Environment, Node, UnauthorizedEnvironment, UndecodableEnvironment
from space.model.runtimes import Isolation

GOLDEN = Path(__file__).with_name("golden")
STORED = (GOLDEN / "environment-1.json").read_bytes().strip()
ENVIRONMENT = Environment.decode(STORED)
NODE = Node(
    ENVIRONMENT.host, frozenset({"avx2", "sse2", "vmx"}), Isolation.HARDWARE_VM, {"firecracker": ("9.0.0",)}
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
    """If this fails, add schema 2 beside schema 1. Never edit a golden file: snapshots depend on it."""
    assert without_prose(Environment.model_json_schema()) == json.loads(
        (GOLDEN / "schema-1.json").read_text()
    )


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
        ("snapshot.format", "10.0.0", "snapshot format 10.0.0"),
        ("snapshot.cpu_features", ["avx512f", "sse2"], "lacks avx512f$"),
        ("isolation", "userspace-kernel", "min_isolation is hardware-vm"),
    ],
)
def test_a_node_runs_only_what_it_may(path, value, why):
    NODE.authorize(ENVIRONMENT)
    with pytest.raises(UnauthorizedEnvironment, match=why):
        NODE.authorize(Environment.decode(changed(path, value)))


def test_stronger_isolation_than_the_least_is_accepted():
    node = replace(NODE, min_isolation=Isolation.USERSPACE_KERNEL)
    node.authorize(ENVIRONMENT)
    with pytest.raises(UnauthorizedEnvironment):
        node.authorize(Environment.decode(changed("isolation", "emulated-vm")))
