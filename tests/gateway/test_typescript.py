"""Runs the examples of the TypeScript SDK's docs, with a local server in place of example.com."""

import pytest

from tests.harness import typescript


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """Made before the test enters the lab, where npm has no route."""
    return typescript.Project.create(tmp_path_factory.mktemp("typescript"))


@pytest.mark.exhaustive
def test_the_examples_print_what_the_docs_say(project, lab, server, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/Dockerfile").write_text("FROM base\nCOPY notes.txt /srv/\n")
    (tmp_path / "app/notes.txt").write_text("from the context\n")
    for name in typescript.examples():
        project.run_example(name, server, tmp_path, "allowed.test")
    sent = [request["headers"].get("authorization") for request in lab.seen("http")]
    assert sent == ["Bearer not-a-real-token"]
