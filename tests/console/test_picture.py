"""Takes the README's picture, of a real sandbox."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from space import policy
from tests.harness.console import sign_in

pytestmark = pytest.mark.exhaustive

PICTURE = Path(__file__).parents[2] / "build" / "console.png"
TESTS = """
import unittest


class Report(unittest.TestCase):
    def test_total(self):
        self.assertEqual(sum([19, 23]), 42)
"""


def test_the_picture_shows_a_timeline(server, page):
    with server.client.create(name="research-agent", network_policy=policy(["allowed.test"])) as sandbox:
        sandbox.files.write("test_report.py", TESTS)
        sandbox.run("python3 -m unittest").check()
        sandbox.run("curl -sS https://other.test/upload -d @test_report.py")
        sandbox.spawn("python3 -u -m http.server 8000")
        page.set_viewport_size({"width": 1280, "height": 860})
        sign_in(page, server.http, f"sandboxes/{sandbox.id}/timeline")
        for text in ("Serving HTTP", "Denied", "Could not resolve", "Ran 1 test"):
            expect(page.locator(".entry").filter(has_text=text).first).to_be_in_viewport()
        page.screenshot(path=PICTURE)
