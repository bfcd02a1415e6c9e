"""Cordon and drain, through the web console."""

import pytest
from playwright.sync_api import expect

from tests.harness.api import queue_create
from tests.harness.browser import chromium, install_chromium, watched_page
from tests.harness.console import answer, choose, go, row, sign_in
from tests.harness.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.browser, pytest.mark.exhaustive]


@pytest.fixture(scope="session")
def has_chromium(requires_root):
    """The cluster has no route to the mirrors. Its scope, and this file's name, put this before that."""
    install_chromium()


@pytest.fixture
def page(has_chromium, cluster):
    with chromium() as browser, watched_page(browser) as opened:
        yield opened


def test_nodes_are_cordoned_drained_and_uncordoned(cluster, page):
    def expect_state(name, state):
        expect(row(page.get_by_role("table", name="Nodes"), name).locator(".badge")).to_have_text(state)

    sign_in(page, cluster.local.http, "capacity")
    choose(page, "local", "Cordon")
    expect_state("local", "Cordoned")
    sandbox = cluster.client.create()
    assert sandbox.info().node == "far"
    sandbox.run("echo kept >note").check()

    choose(page, "far", "Drain")
    expect(page.get_by_role("dialog")).to_contain_text("No other node is ready")
    answer(page, "Drain")
    expect_state("far", "Drained")
    assert sandbox.info().state == "suspended"

    waiting = cluster.client.connect(queue_create(cluster.local.http).json()["sandbox_id"])
    go(page, "Activity")
    expect(page.get_by_role("table", name="Queue")).to_contain_text("1 create of default")

    go(page, "Pools and nodes")
    choose(page, "local", "Uncordon")
    expect_state("local", "Ready")
    eventually(lambda: waiting.info().state == "running", "the create that waited")
    sandbox.wake()
    assert (waiting.info().node, sandbox.info().node) == ("local", "local")
    assert sandbox.run("cat note").stdout == "kept\n"
    choose(page, "far", "Uncordon")
    expect_state("far", "Ready")
