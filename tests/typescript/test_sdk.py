"""The TypeScript SDK. Most of its tests are in sdk/typescript/test/, and run from its packed archive."""

import json
import os
import random
import subprocess

import pytest

import space
from space.model.dockerfile.ignore import Ignore
from space.model.errors import InvalidRequest
from tests.harness import node, typescript
from tests.harness.images import busybox_layer
from tools.typescript import SDK, TYPES, types

# One file, so that one process of a run packs and compiles the SDK.
WITH_MOCKS = ["address", "downloads", "frames", "transport"]
WITH_A_SANDBOX = ["commands", "files", "network", "resuming", "sandboxes"]
EXHAUSTIVE = ["lifecycle", "silence"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return typescript.Project.create(tmp_path_factory.mktemp("typescript"))


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """A file with a key and its self-signed certificate."""
    pem = tmp_path_factory.mktemp("certificate") / "server.pem"
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", "-"]
    names = ["-subj", "/CN=space.test", "-addext", "subjectAltName=DNS:space.test,IP:127.0.0.1"]
    pem.write_bytes(subprocess.check_output(["openssl", "req", "-x509", *key, *names]))
    return pem


def test_every_file_of_tests_is_run():
    found = {path.name.removesuffix(".test.ts") for path in (SDK / "test").glob("*.test.ts")}
    assert found == {*WITH_MOCKS, *WITH_A_SANDBOX, *EXHAUSTIVE, "templates"}


def test_the_lock_pins_every_package_and_names_no_registry():
    manifest = json.loads((SDK / "package.json").read_text())
    packages = json.loads((SDK / "package-lock.json").read_text())["packages"]
    own = packages.pop("")
    assert manifest["version"] == space.__version__
    assert own == {name: manifest[name] for name in own}, "run `bin/lock`"
    assert [name for name, each in packages.items() if "resolved" in each or "integrity" not in each] == []


@pytest.mark.slow
def test_the_types_are_as_new_as_the_api():
    env = os.environ | {"PATH": node.path_with_node()}
    is_current = TYPES.read_text() == types(typescript.modules(), env)
    assert is_current, "run `bin/typescript-types`"


@pytest.mark.slow
def test_the_linter_and_the_formatter_find_nothing(tmp_path):
    typescript.tool(typescript.checkout(tmp_path / "source"), "npm", "run", "lint")


@pytest.mark.slow
def test_the_archive_has_only_what_runs_and_needs_two_packages(project):
    installed = project.path / "node_modules"
    assert {path.name for path in (installed / "space-sandbox").iterdir()} == {
        "README.md",
        "dist",
        "package.json",
    }
    only_for_the_compiler = {"@types", "undici-types"}
    names = {path.name for path in installed.glob("[!.]*") if any(path.iterdir())}
    assert names - only_for_the_compiler == {"space-sandbox", "undici", "ws"}


@pytest.mark.slow
@pytest.mark.parametrize("area", WITH_MOCKS)
def test_with_mocks(project, certificate, area):
    project.run_tests(area, TEST_CERTIFICATE=certificate)


@pytest.mark.parametrize(
    "area",
    [
        *(pytest.param(area, marks=pytest.mark.slow) for area in WITH_A_SANDBOX),
        *(pytest.param(area, marks=pytest.mark.exhaustive) for area in EXHAUSTIVE),
    ],
)
def test_with_a_real_server(project, certificate, sandbox, server, area):
    data_dir = server.installation.data_dir
    project.run_tests(
        area, server, TEST_CERTIFICATE=certificate, TEST_SANDBOX=sandbox.id, TEST_DATA_DIR=data_dir
    )


@pytest.mark.exhaustive
def test_templates(project, own_server, tmp_path):
    own_server.up()
    archive = tmp_path / "tiny.tar"
    archive.write_bytes(busybox_layer(own_server, "sh", "cat", "find", "sleep", "sort"))
    project.run_tests("templates", own_server, TEST_ARCHIVE=archive)


@pytest.mark.slow
def test_a_build_context_has_the_same_files_as_from_python(project):
    chance = random.Random(23)
    words = ["a", "b", "ab", ".", "..", "*", "**", "?", "[ab]", "[^a]", "[a-b]", r"\*", "é😀", "/", "/", "/"]
    names = ["a", "b", "ab", "ba", "aab", "*", "é😀"]

    def pattern():
        rare = chance.choices(["", "[", "\\", "[b-a]", "[^]", " "], [100, 1, 1, 1, 1, 1])[0]
        return (
            chance.choice(["", "", "!", "#"]) + "".join(chance.choices(words, k=chance.randint(1, 5))) + rare
        )

    def choices(text, paths):
        try:
            ignore = Ignore(text)
        except InvalidRequest as error:
            return error.message
        return [
            ("search" if ignore.may_except_within(path) else "skip") if ignore.excludes(path) else "keep"
            for path in paths
        ]

    cases = [
        (
            "\r\n".join(pattern() for _ in range(chance.randint(1, 5))),
            ["/".join(chance.choices(names, k=chance.randint(1, 4))) for _ in range(10)],
        )
        for _ in range(2000)
    ]
    script = """
        import { json } from "node:stream/consumers";
        import { Ignore } from "./node_modules/space-sandbox/dist/templates/ignore.js";
        console.log(JSON.stringify((await json(process.stdin)).map(([text, paths]) => {
          try {
            const ignore = new Ignore(text, ".dockerignore");
            return paths.map((path) => ignore.choose(path, true));
          } catch (error) {
            return error.message;
          }
        })));"""
    answers = json.loads(project.run("--input-type=module", "-e", script, stdin=json.dumps(cases)))
    assert {"keep", "skip", "search"} <= {each for answer in answers for each in answer}
    for case, answer in zip(cases, answers, strict=True):
        assert answer == choices(*case), case
