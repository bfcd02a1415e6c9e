import subprocess

import pytest

from space.linux.netns import NetworkNamespace


@pytest.fixture
def offline(requires_root):
    """In a namespace that has only loopback."""
    namespace = NetworkNamespace.create()
    with namespace.entered():
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        yield
    namespace.close()
