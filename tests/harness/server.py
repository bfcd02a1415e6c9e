"""A real installation of Space, driven through its command line."""

import asyncio
import dataclasses
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import cache
from unittest import mock

import asyncpg
import httpx

from space import Client
from space.control.db import api_keys
from space.host import postgres, services
from space.host.accounts import DATABASE_USER, account
from space.host.server import down
from space.host.terminal import Terminal
from space.images.builder import ImageBuilder
from space.images.cache import source_digest
from space.images.catalog import read_catalog
from space.images.templates import TemplateStore
from space.installation import Installation
from space.linux import commands, files
from space.model.credentials import Credential, fingerprint
from space.rpc.gateway import ListSandboxes, LocalGatewayClient
from space.rpc.worker import calls
from space.rpc.worker.client import WorkerClient
from space.settings import load_settings
from space.worker.node import reservations
from tests.harness import host
from tests.harness.cache import host_cache
from tests.harness.waiting import WAIT_TIMEOUT_S, eventually

SPACE = (sys.executable, "-P", "-m", "space")
# Where a host gets its programs, and how slow it is, apply to the tests too; its other settings do not.
_INHERITED = (
    "SPACE_CACHE_DIR",
    "SPACE_DEBIAN_MIRROR",
    "SPACE_FIRECRACKER_DIR",
    "SPACE_GVISOR_DIR",
    "SPACE_KVM_PROBE_S",
    "SPACE_RUNTIMES",
    "SPACE_GUEST_SILENCE_S",
)

NO_HUB = "127.0.0.1:1"
"""On loopback and not trusted, so a pull from Docker Hub is refused before anything is dialled."""


def hub_at(host):
    """The `registry_aliases` that put `host` in Docker Hub's place. An alias has no fallback."""
    return json.dumps({"docker.io": host})


@cache
def tls_context():
    """httpx's default. Without it, each client reads all of the authorities again."""
    return httpx.create_ssl_context(trust_env=False)


def http_client(url, secret):
    headers = {"Authorization": f"Bearer {secret}"} if secret else {}
    return httpx.Client(
        base_url=url, headers=headers, timeout=WAIT_TIMEOUT_S, trust_env=False, verify=tls_context()
    )


class Server:
    def __init__(self, data_dir, **settings):
        self.installation = Installation(data_dir.resolve())
        self.cgroup = reservations.cgroup_for(self.installation)
        self.worker = WorkerClient(self.installation.worker_socket)
        self.env = {
            name: value
            for name, value in os.environ.items()
            if name in _INHERITED or not name.startswith("SPACE_")
        }
        self.configure(data_dir=self.installation.data_dir, config="/dev/null", port=0, pool_size=0)
        self.configure(
            firecracker_url="off", gvisor_url="off", package_mirrors="off"
        )  # Tests send nothing to the internet.
        self.configure(registry_aliases=hub_at(NO_HUB))
        self.env["DOCKER_CONFIG"] = str(self.installation.data_dir / "docker")  # Not the developer's logins.
        self.configure(**settings)
        self.client = self.http = None
        self.may_log_tracebacks = False
        """A test that kills or starves a service on purpose can set this."""
        self.skips_initdb = False
        """Whether `up`, if it is the first command, starts from a copy of an empty database."""

    def configure(self, **settings):
        """Takes effect at the next `up`."""
        if settings.get("runtimes") == "qemu":  # It may be emulated, which `auto` does not pick.
            settings.setdefault("runtime", "qemu")
        self.env |= {f"SPACE_{name.upper()}": str(value) for name, value in settings.items()}

    def cli(self, *arguments, check=True, program=SPACE, **env):
        done = subprocess.run(
            [*program, *arguments],
            env=self.env | env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            cwd="/",
        )
        assert not check or done.returncode == 0, done.stderr
        return done

    def spawn(self, *arguments, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [*SPACE, *arguments],
            env=self.env,
            # A shell starts background jobs, the tests perhaps among them, with SIGINT ignored.
            **{"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)} | pipes | options,
        )

    def up(self, *arguments):
        is_plain = not arguments and "SPACE_DATABASE_URL" not in self.env
        if self.skips_initdb and is_plain and not self.installation.data_dir.exists():
            self._copy_empty_database()
        done = self.cli("up", "--detach", *arguments)
        self._close_clients()
        self.url = self.installation.url_file.read_text()
        if not self.url:  # It is only a node.
            return done
        self.api_key = self.installation.api_key_file.read_text().strip()
        self.client = Client(self.url, self.api_key)
        self.http = self.http_with(self.api_key)
        return done

    def down(self, *arguments):
        self._close_clients()
        done = self.cli("down", *arguments)
        self.assert_nothing_left()
        return done

    def shut_down(self):
        """Does what `down("--no-suspend")` does, without the cost of starting the command line."""
        self._close_clients()
        down(self.installation, Terminal(), suspend=False)
        self.assert_nothing_left()

    def http_with(self, secret):
        return http_client(self.url, secret)

    def pid(self, service):
        process = services.running(self.installation, service)
        return process and process.pid

    def kill(self, service):
        """Kills a service, and returns once the supervisor has restarted it."""
        old = self.pid(service)
        os.kill(old, signal.SIGKILL)
        eventually(lambda: self.pid(service) not in (None, old), f"a new {service}")

    @contextmanager
    def stopped(self, service):
        os.kill(pid := self.pid(service), signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    def add_template(self, tag, rootfs=None, **changes):
        """Adds a copy of `base` with these changes to its manifest. It is available from the next `up`."""
        catalog, templates = read_catalog(self.installation), TemplateStore(self.installation.templates_dir)
        base = catalog.tags["base:latest"]
        if rootfs:
            changes["rootfs"] = files.digest_file(rootfs)
        manifest = dataclasses.replace(templates.manifest(base), **changes)
        catalog.tags[tag] = templates.add(manifest, rootfs or templates.tars(base)[0])
        files.write_record(self.installation.catalog_file, catalog)

    def image_builder(self):
        with mock.patch.dict(os.environ, self.env, clear=True):
            return ImageBuilder(load_settings(), Terminal().step)

    def runtimes(self):
        return asyncio.run(self.worker.call(calls.Describe())).runtimes

    def pools(self):
        return asyncio.run(self.worker.call(calls.Describe())).pools

    def wait_pools_full(self):
        eventually(
            lambda: all(pool.ready == pool.size and not pool.is_filling for pool in self.pools()), "pools"
        )

    def machine(self, sandbox):
        """The directory and the cgroup of a sandbox's machine."""
        for record in (self.installation.store_dir / "machines").glob("*/machine.json"):
            with suppress(FileNotFoundError):  # Another sandbox's, which is being removed.
                if json.loads(record.read_text())["sandbox_id"] == sandbox.id:
                    return record.parent, self.cgroup.child(record.parent.name)
        raise AssertionError(f"{sandbox} has no machine")

    def with_database(self, work):
        async def connected():
            connection = await asyncpg.connect(postgres.url(self.installation))
            try:
                return await work(connection)
            finally:
                await connection.close()

        return asyncio.run(connected())

    def sql(self, query, *arguments):
        return self.with_database(lambda connection: connection.fetch(query, *arguments))

    def key_for(self, organization):
        key = Credential.API_KEY.new()
        self.with_database(
            lambda connection: api_keys.upsert(connection, organization, "default", "test", fingerprint(key))
        )
        return key

    def logs(self):
        return "".join(log.read_text(errors="replace") for log in self.installation.log_dir.glob("*.log"))

    def assert_logged_no_traceback(self):
        logs = self.logs()
        # asyncpg logs tracebacks of its own while the database is away.
        has_database_died = "database system was interrupted" in logs
        found = re.search('File ".*/space/' if has_database_died else "Traceback", logs)
        assert not found, logs[max(found.start() - 500, 0) :][:5000]

    def assert_no_leaks(self):
        """Every machine's directory, cgroup and network namespace belongs to a sandbox or a pool."""

        def worker_is_clean():
            statuses = asyncio.run(self.worker.call(calls.ListMachines()))
            idle = sum(pool.ready for pool in self.pools())
            running = idle + sum(not status.ended for status in statuses)
            namespaces = [name for name in host.descriptors(self.pid("worker")) if name.startswith("net:")]
            directories = list((self.installation.store_dir / "machines").iterdir())
            return (
                len(directories) == idle + len(statuses)
                and len(self.cgroup.children()) == len(namespaces) == running
            )

        eventually(worker_is_clean, "the worker to release what no sandbox uses")

        async def gateway_is_clean():
            running = {
                status.sandbox_id
                for status in await self.worker.call(calls.ListMachines())
                if not status.ended
            }
            served = set()
            for key in range(int(self.env.get("SPACE_GATEWAY_PROCESSES", 2))):
                process = await LocalGatewayClient.open(self.installation.gateway_socket, str(key))
                served |= set(await process.call(ListSandboxes()))
                process.close()
            return served <= running

        eventually(lambda: asyncio.run(gateway_is_clean()), "the gateway to release ended sandboxes")

    def cached(self):
        """The snapshots in the worker's cache."""
        return list(self.installation.store_dir.glob("snapshots/snap_*"))

    def empty_cache(self):
        """Each is renamed first, since the worker may be removing it too."""
        for snapshot in self.cached():
            with suppress(FileNotFoundError):
                files.remove(snapshot.rename(snapshot.with_name(f".{snapshot.name}")))

    def stored(self, folder):
        """The objects in this folder of the default object store, encrypted or not."""
        return list(self.installation.objects_dir.glob(f"v[12]/{folder}/*"))

    def assert_no_snapshots(self):
        def is_clean():
            on_disk = [*self.cached(), *self.installation.store_dir.glob("scratch/*")]
            in_store = [*self.stored("snapshots"), *self.stored("pending")]
            return not (on_disk or in_store or self.sql("SELECT FROM snapshots"))

        eventually(is_clean, "every snapshot to be collected")

    def assert_nothing_left(self):
        """A namespace has no name or mount, so none outlives the processes."""
        data_dir = self.installation.data_dir
        assert host.processes_that_mention(f"{data_dir}\0", f"{data_dir}/", self.installation.id) == {}
        assert host.mounts_under(data_dir) == []
        assert [
            found for path in self.cgroup.paths.values() for found in path.parent.glob(f"{path.name}*")
        ] == []
        assert not self.installation.runtime_dir.exists()
        eventually(lambda: not host.loop_devices_under(data_dir), "the loop device to go")

    def _copy_empty_database(self):
        def initialize(target):
            postgres.initialize(self.installation)
            commands.run(["mv", self.installation.database_dir, target])

        if versions := postgres.installed_versions():  # Otherwise set-up has yet to install it.
            self.installation.data_dir.mkdir(0o700)
            owner = account(DATABASE_USER)
            inputs = [source_digest(postgres.__file__), max(versions), owner.pw_uid, owner.pw_gid]
            empty = host_cache().get("empty-database", inputs, "Creating an empty database", initialize)
            commands.run(["cp", "--archive", empty, self.installation.database_dir])

    def _close_clients(self):
        if self.client:
            self.client.close()
            self.http.close()


@contextmanager
def installed(data_dir, **settings):
    """Yields a server that is not up yet. Afterwards, stops it and checks for tracebacks and leaks."""
    server = Server(data_dir, **settings)
    try:
        yield server
        if server.installation.is_up():
            server.assert_no_leaks()
        if not server.may_log_tracebacks:
            server.assert_logged_no_traceback()
    except Exception:
        print(server.logs()[-20_000:])  # They may be on a disk that goes with the test.
        raise
    finally:
        server.shut_down()
        # The logs stay, for whoever has a failure to explain.
        for entry in set(data_dir.glob("*")) - {server.installation.log_dir}:
            files.remove(entry)
