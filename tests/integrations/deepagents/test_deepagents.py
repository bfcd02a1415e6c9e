import pytest

from tests.harness.images import busybox_layer, load
from tests.harness.oci import oci_archive

pytestmark = pytest.mark.exhaustive

# These expect relative paths and directories from glob, and a write that never replaces a file. Since 0.7,
# deepagents' own contract says the opposite. inside/test_backend.py checks that contract.
OUTDATED = [
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_directories",
    "test_glob_with_question_mark",
    "test_write_existing_file_fails",
]


def test_conformance(framework):
    outcomes = framework.pytest("test_conformance.py::TestSpace")
    outcomes.passed.remove("test_no_overrides_DO_NOT_OVERRIDE")  # It checks the subclass, not the backend.
    assert (len(outcomes.passed), sorted(outcomes.failed), outcomes.skipped) == (78, OUTDATED, [])


def test_deepagents_own_file_tools_fail_the_same_tests(framework):
    outcomes = framework.pytest(
        *(f"test_conformance.py::TestReference::{name}" for name in [*OUTDATED, "test_glob_no_matches"])
    )
    assert (outcomes.passed, sorted(outcomes.failed)) == (["test_glob_no_matches"], OUTDATED)


def test_backend(framework):
    framework.pytest("test_backend.py").assert_all_passed()


def test_example_in_an_image_without_python(framework, server, tmp_path):
    load(server, tmp_path, "only-busybox", oci_archive([busybox_layer(server, "sh")], {}))
    assert framework.example("deepagents_agent.py", "only-busybox").splitlines() == [
        "first try: 41",
        "after the fix: 42",
        "after the rollback: 41",
    ]
