"""A company's network beside the lab: its host gets out only through a real proxy, Debian's tinyproxy."""

import re
import socket
import subprocess
from contextlib import ExitStack, contextmanager

from space.linux.netns import NetworkNamespace
from tests.harness.lab import GRPC, OPENED, PRIVATE, RESOLVER, ZONE, ip
from tests.harness.programs import debian_program
from tests.harness.waiting import eventually

HOST, PROXY, PORT = "10.7.0.1", "10.7.0.2", 3128
PASSWORD = "hunter2-hunter2"
URL = f"http://staff:{PASSWORD}@{PROXY}:{PORT}"
DIRECT = (RESOLVER, GRPC, OPENED)
"""All that the host has a route to, beside the proxy."""
NAMES = ZONE | {"moving.test": PRIVATE, "inside.example": PRIVATE, "wiki.internal": PRIVATE}
"""What the proxy resolves names to. The host has the lab's resolver."""


class Company:
    def __init__(self, host, log):
        self.host = host
        self._log = log
        self._skipped = 0

    def reset(self):
        self._skipped = len(self._log.read_text())

    def requests(self):
        """Each `METHOD TARGET` that the proxy has received since `reset`."""
        return set(re.findall(r"Request \(.*?\): (\S+ \S+) HTTP", self._log.read_text()[self._skipped :]))


@contextmanager
def company(lab, directory):
    """Like most proxies, it opens no tunnel to port 80."""
    program = debian_program("tinyproxy-bin", "usr/bin/tinyproxy")
    (directory / "hosts").write_text("".join(f"{address} {name}\n" for name, address in NAMES.items()))
    config = [f"Listen {PROXY}", f"Port {PORT}", f"BasicAuth staff {PASSWORD}", "LogLevel Connect"]
    config += ['LogFile "/etc/log"', "ConnectPort 443", "ConnectPort 5432", "Timeout 600"]
    (directory / "config").write_text("\n".join([*config, ""]))
    (directory / "nsswitch.conf").write_text("hosts: files\n")
    # With an /etc of its own. A copy of all the host's mounts would keep other tests' disks in use.
    argv = ["bwrap", "--die-with-parent", "--dev", "/dev", "--bind", directory, "/etc"]
    argv += ["--ro-bind", "/usr", "/usr", "--symlink", "usr/lib", "/lib", "--symlink", "usr/lib64", "/lib64"]
    argv += ["--ro-bind", program, "/tinyproxy", "/tinyproxy", "-d", "-c", "/etc/config"]

    def is_listening():
        assert process.poll() is None
        with host.entered(), socket.socket() as probe:
            return probe.connect_ex((PROXY, PORT)) == 0

    with ExitStack() as stack:
        stack.callback((host := NetworkNamespace.create()).close)
        ip(host, "link set lo up", f"link add office type veth peer name office netns {lab.internet.path}")
        ip(lab.internet, "link set lo up", f"address add {PROXY}/24 dev office", "link set office up")
        stack.callback(ip, host, "link delete office")
        routes = (f"route add {address} via {PROXY}" for address in DIRECT)
        ip(host, f"address add {HOST}/24 dev office", "link set office up", *routes)
        with lab.internet.entered():
            process = stack.enter_context(subprocess.Popen(argv))
        stack.callback(process.kill)
        eventually(is_listening, "the proxy")
        yield Company(host, directory / "log")
