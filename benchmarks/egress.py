"""Three routes from one client to one nginx, taking turns, all inside the tests' lab.

The gateway is that of a real server. The client runs on the host, at the guest's end of a sandbox's link, so
that no runtime's speed is in the figures.
"""

import asyncio
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from space import policy
from space.cli.output import print_table
from space.images.cache import ArtifactCache
from space.images.programs import loader
from space.linux import files, hardware
from space.linux.netns import NetworkNamespace
from space.rpc.gateway import Drop, LocalGatewayClient, SandboxGrant
from space.worker.machines import network
from tests.harness import host
from tests.harness.lab import OTHER, RESOLVER, running_lab
from tests.harness.server import Server, installed
from tests.harness.waiting import eventually

ROUNDS = 3
CONNECTIONS = 16
SECONDS = 3
BULK_BYTES = 2_000_000_000
NAME = "other.test"

_MISSED = "MISSED"
_MITMPROXY_PORT = 8443
_NGINX = """
daemon off; master_process off; pid pid; error_log stderr;
events {}
http {
    access_log off; keepalive_requests 10000000;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server { listen 443 ssl; http2 on; ssl_certificate origin.crt; ssl_certificate_key origin.key; root .; }
}
"""


@dataclass(frozen=True)
class Route:
    name: str
    namespace: NetworkNamespace
    address: str
    pid: int | None

    def run(self, *argv: str | Path) -> str:
        with self.namespace.entered():
            return subprocess.check_output(argv, text=True)


def requests_per_s(route: Route, h2load: list[str | Path], version: str) -> float:
    options = [f"--alpn-list={version}", f"--clients={CONNECTIONS}", f"--duration={SECONDS}"]
    output = route.run(*h2load, *options, f"--connect-to={route.address}", f"https://{NAME}/small")
    if f"Application protocol: {version}" not in output or " 0 failed, 0 errored" not in output:
        sys.exit(f"{route.name} failed:\n{output}")
    return float(re.findall(r"([\d.]+) req/s", output)[0])


def bulk_mb_per_s(route: Route, version: str) -> float:
    options = ["--http2" if version == "h2" else "--http1.1", "--connect-to", f"::{route.address}"]
    options += ["-o/dev/null", "-w%{size_download} %{speed_download}"]
    output = route.run("curl", "-sSfk", *options, f"https://{NAME}/large")
    if int(output.split()[0]) != BULK_BYTES:
        sys.exit(f"{route.name} delivered {output.split()[0]} bytes")
    return float(output.split()[1]) / 1e6


def measure(routes: list[Route], h2load: list[str | Path]) -> list[list[str]]:
    table = [["MEASURE", *(route.name.upper() for route in routes), "SPACE/MITMPROXY", "TARGET"]]
    for version in ("http/1.1", "h2"):
        for name, target, repeats, once in (
            ("requests/s", 3, ROUNDS, lambda route, version: requests_per_s(route, h2load, version)),
            ("MB/s", 1, 1, bulk_mb_per_s),
        ):
            for route in routes[1:]:
                Path(f"/proc/{route.pid}/clear_refs").write_text("5")
            before = {route.pid: host.resident_mib(route.pid) for route in routes if route.pid}
            rounds = [[once(route, version) for route in routes] for _ in range(repeats)]
            medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
            ratio = medians[2] / medians[1]
            verdict = f"at least {target}: {'met' if ratio >= target else _MISSED}"
            table.append(
                [f"{version} {name}", *(f"{median:.0f}" for median in medians), f"{ratio:.2f}", verdict]
            )
            print(*table[-1], file=sys.stderr)
        grown = [f"{host.resident_mib(pid, 'VmHWM') - mib:.1f}" for pid, mib in before.items()]
        table.append([f"{version} MiB grown by 2 GB", "", *grown, "", ""])
    return table


def exit_code(table: list[list[str]]) -> int:
    return int(any(row[-1].endswith(_MISSED) for row in table))


def install_mitmproxy(cache: ArtifactCache) -> list[str | Path]:
    requirements = Path(__file__).with_name("mitmproxy.txt")

    def build(target: Path) -> None:
        pip = [sys.executable, "-m", "pip", "install", "-qq", "--require-hashes", "--no-deps"]
        subprocess.run([*pip, "--target", target, "-r", requirements], check=True)

    found = cache.get(
        "mitmproxy", [files.digest_file(requirements), sys.version], "Installing mitmproxy", build
    )
    start = "from mitmproxy.tools.main import mitmdump; mitmdump()"
    return ["env", f"PYTHONPATH={found}", sys.executable, "-S", "-c", start]


def link_to_gateway(server: Server, stack: ExitStack) -> NetworkNamespace:
    """The guest's end of a link that is sealed and served as a sandbox's is."""
    network.seal(near := NetworkNamespace.create())
    stack.callback(near.close)
    stack.callback((far := network.add_veth(near)).close)
    # The link takes the place of a real sandbox's, since the api drops a grant for any other id.
    sandbox = stack.enter_context(server.client.create(network_policy=policy([NAME])))

    async def listen(_: str) -> list[socket.socket]:
        return network.listen(near)

    async def replace_link() -> None:
        with closing(
            await LocalGatewayClient.open(server.installation.gateway_socket, "0", listen)
        ) as process:
            await process.call(Drop(sandbox.id))
            await process.introduce(SandboxGrant(sandbox.id, 0, policy([NAME]), {}))

    asyncio.run(replace_link())
    return far


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that all is taken down.
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        server = stack.enter_context(installed(scratch / "data", runtimes="gvisor", gateway_processes=1))
        server.cli("setup")
        builder = server.image_builder()
        tree = builder.debian.unpacked("nginx and h2load", ["nginx", "nghttp2-client"])
        libraries = tree / f"usr/lib/{hardware.architecture()}-linux-gnu"
        unpacked = [libraries / Path(loader()).name, "--library-path", libraries]
        mitmdump = install_mitmproxy(builder.cache)

        (scratch / "nginx.conf").write_text(_NGINX)
        (scratch / "small").write_bytes(bytes(1024))
        with (scratch / "large").open("wb") as large:
            large.truncate(BULK_BYTES)
        nginx = [*unpacked, tree / "usr/sbin/nginx", "-p", scratch, "-c", "nginx.conf", "-e", "stderr"]
        lab = stack.enter_context(running_lab(scratch, sites=nginx))

        stack.enter_context(lab.host.entered())
        server.configure(egress_ca_file=lab.authority, egress_resolvers=RESOLVER)
        server.up()
        stack.callback(server.down)
        settings = [
            f"confdir={scratch}",
            "ssl_insecure=true",
            "keep_host_header=true",
            "stream_large_bodies=1m",
        ]
        mode = f"--mode=reverse:https://{OTHER}@127.0.0.1:{_MITMPROXY_PORT}"
        mitmproxy = stack.enter_context(
            subprocess.Popen([*mitmdump, "-q", mode, *(f"--set={each}" for each in settings)])
        )
        stack.callback(mitmproxy.terminate)
        eventually(
            lambda: f":{_MITMPROXY_PORT:04X}" in Path("/proc/thread-self/net/tcp").read_text(), "mitmproxy"
        )

        guest = link_to_gateway(server, stack)
        routes = [
            Route("direct", lab.host, f"{OTHER}:443", None),
            Route("mitmproxy", lab.host, f"127.0.0.1:{_MITMPROXY_PORT}", mitmproxy.pid),
            Route("space", guest, f"{OTHER}:443", host.children(server.pid("gateway"))[0]),
        ]
        table = measure(routes, [*unpacked, tree / "usr/bin/h2load"])
    print(
        f"{hardware.cores()} cores of {hardware.cpu_model()}; request rates are medians of {ROUNDS} rounds\n"
    )
    print_table(table)
    return exit_code(table)


if __name__ == "__main__":
    sys.exit(main())
