"""Gives the host the packages, users and cached builds of a server: `python -m tests.harness.host_setup`."""

import tempfile
from pathlib import Path

from tests.harness.server import installed


def set_up_host():
    with tempfile.TemporaryDirectory() as scratch, installed(Path(scratch, "data")) as server:
        server.up()


if __name__ == "__main__":
    set_up_host()
