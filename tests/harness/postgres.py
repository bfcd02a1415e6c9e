"""A PostgreSQL in a temporary directory, and the pooler and the proxy that a managed one has."""

import asyncio
import os
import shutil
import socket
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from space.host import packages
from space.host.postgres import installed_versions
from space.host.terminal import Terminal
from tests.harness.cache import host_cache
from tests.harness.loopback import free_port
from tests.harness.waiting import eventually

PASSWORD = "hunter2"
_USER = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.


def programs_dir():
    if not installed_versions():
        if os.geteuid() != 0:
            pytest.fail("this test needs PostgreSQL: apt-get install postgresql", pytrace=False)
        packages.install(["postgresql"], Terminal(assume_yes=True))
    return max(installed_versions().items())[1]


def _give_to_user(path):
    if _USER:
        shutil.chown(path, _USER)


def url_of(port, host="127.0.0.1", user="tests"):
    return f"postgresql://{user}:{PASSWORD}@{host}:{port}/postgres"


class Postgres:
    def __init__(self, directory):
        self.directory, self.port = directory, free_port()
        self.url = url_of(self.port)

    def write(self, name, content):
        (path := self.directory / name).write_bytes(content)
        path.chmod(0o600)
        _give_to_user(path)

    def sql(self, statement):
        return self._run("psql", "--no-psqlrc", "-At", self.url, "--command", statement).strip()

    def promote(self):
        self._run("pg_ctl", "-D", "data", "promote")

    def stop(self):
        if (self.directory / "data/postmaster.pid").exists():
            self._run("pg_ctl", "-D", "data", "stop", "--mode=immediate")

    def _run(self, program, *arguments):
        argv = [programs_dir() / program, *arguments]
        env = {"HOME": str(self.directory), "LC_ALL": "C.UTF-8"}
        return subprocess.check_output(argv, cwd=self.directory, user=_USER, env=env, text=True)


@contextmanager
def postgres(*options, files=None, standby_of=None):
    """`files` go in its data directory."""
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        _give_to_user(scratch)
        server = Postgres(Path(scratch))
        if standby_of:
            source = f"--dbname={standby_of.url}"
            server._run("pg_basebackup", "-D", "data", source, "-R", "--checkpoint=fast", "--no-sync")
        else:
            server.write("password", PASSWORD.encode())
            login = ("--username=tests", "--pwfile=password", "--auth=scram-sha-256")
            server._run("initdb", "-D", "data", *login, "--no-sync")
        for name, content in (files or {}).items():
            server.write(f"data/{name}", content)
        options = " ".join([f"-p {server.port} -h 127.0.0.1 -k ''", *options])
        server._run("pg_ctl", "-D", "data", "start", "--log=log", f"--options={options}")
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def external_database():
    """Yields the URL of an empty database."""
    with postgres() as server:
        yield server.url


def _unpack_pgbouncer(target):
    """It is not installed, since that would start a service."""
    with tempfile.TemporaryDirectory() as scratch:
        # Its libraries' packages have other names in each release, so apt is asked for them.
        plan = ["apt-get", "install", "--simulate", "--no-install-recommends", "pgbouncer"]
        if subprocess.run(plan, capture_output=True).returncode:
            subprocess.run(["apt-get", "update", "--quiet"], check=True)
        lines = subprocess.check_output(plan, text=True).splitlines()
        wanted = {"pgbouncer", *(line.split()[1] for line in lines if line.startswith("Inst "))}
        subprocess.run(["apt-get", "download", "--quiet", *wanted], cwd=scratch, check=True)
        for package in Path(scratch).glob("*.deb"):
            subprocess.run(["dpkg", "-x", package, target], check=True)


@contextmanager
def pgbouncer(server, **settings):
    """Yields the URL of a pooler in front of `server`."""
    root = host_cache().get("download-pgbouncer", [], "Unpacking pgbouncer", _unpack_pgbouncer)
    settings |= {"listen_addr": "127.0.0.1", "listen_port": (port := free_port()), "unix_socket_dir": ""}
    settings |= {"auth_type": "scram-sha-256", "auth_file": server.directory / "users"}
    if _USER:
        settings["user"] = _USER
    lines = ["[databases]", f"* = host=127.0.0.1 port={server.port}", "[pgbouncer]"]
    server.write("users", f'"tests" "{PASSWORD}"\n'.encode())
    server.write("pgbouncer.ini", "\n".join([*lines, *(f"{k} = {v}" for k, v in settings.items())]).encode())
    env = {"LD_LIBRARY_PATH": os.pathsep.join(map(str, root.glob("**/lib/*-linux-gnu")))}

    def is_listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(
        [root / "usr/sbin/pgbouncer", server.directory / "pgbouncer.ini"], env=env
    ) as process:
        try:
            eventually(is_listening, "pgbouncer")
            yield url_of(port)
        finally:
            process.kill()


class Endpoint:
    """A provider's address. As with DNS, pointing it elsewhere moves no connection that is already made."""

    def __init__(self, server, port):
        self.server, self.url = server, url_of(port)
        self.silent = set()
        """Servers whose connections stay open and carry nothing."""

    async def _forward(self, reader, writer):
        async def copy(source, target):
            with suppress(OSError):
                while data := await source.read(65_536):
                    if server not in self.silent:
                        target.write(data)
            target.close()

        server = self.server
        try:
            upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", server.port)
        except OSError:
            writer.close()
            return
        try:
            with suppress(asyncio.CancelledError):
                await asyncio.gather(copy(reader, upstream_writer), copy(upstream_reader, writer))
        finally:
            writer.close()
            upstream_writer.close()


@contextmanager
def endpoint(server):
    listener, stop = socket.create_server(("127.0.0.1", 0)), threading.Event()
    made = Endpoint(server, listener.getsockname()[1])

    async def serve():
        serving = await asyncio.start_server(made._forward, sock=listener)
        await asyncio.to_thread(stop.wait)
        serving.close()

    (thread := threading.Thread(target=lambda: asyncio.run(serve()))).start()
    try:
        yield made
    finally:
        stop.set()
        thread.join()
