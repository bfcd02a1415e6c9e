"""The real API server on a real PostgreSQL, with no worker. It needs no root, and can start no sandbox.

It runs as the API server of a cluster whose only node is lost. The database still has that node's runtime and
the template `base`, so a create goes through every check before it finds no capacity.
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from uuid import UUID

import asyncpg
import httpx

from space import Client
from space.certificates import new_authority
from space.control.db.database import Database
from space.model.credentials import Credential, fingerprint
from tests.harness.postgres import postgres
from tests.harness.rows import DIGEST, new_keyring
from tests.harness.server import NO_HUB, SPACE, http_client, hub_at

_ANY_PORT = "127.0.0.1:0"

# Both are in their stored formats, which a new release must still read.
_BASE = {"version": 1, "architecture": "x86_64", "rootfs": DIGEST, "min_disk_mib": 512}
_NODE = {
    "menu": {
        "offers": [{"runtime": "gvisor", "isolation": "userspace-kernel", "environment": DIGEST}],
        "unavailable": {},
    },
    "environments": [],
    "tags": {"base:latest": DIGEST},
    "templates": {DIGEST: _BASE},
    "pools": [],
}


class Api:
    """`http` and `client` have the operator's key."""

    def __init__(self, url, api_key, pid, database_url, log_file):
        self.url, self.api_key, self.pid = url, api_key, pid
        self._database_url, self._log_file = database_url, log_file
        self.http, self.client = self.http_with(api_key), Client(url, api_key)

    def http_with(self, secret):
        return http_client(self.url, secret)

    def cli(self, *arguments, **env):
        """Runs `space` with the operator's key. The caller checks the exit code."""
        home = self._log_file.parent
        env = _environment(api_url=self.url, api_key=self.api_key, data_dir=home) | env
        return subprocess.run(
            [*SPACE, *arguments],
            env=env | {"HOME": str(home)},  # Not the developer's contexts or logins.
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )

    def sql(self, query, *arguments):
        async def fetch():
            connection = await asyncpg.connect(self._database_url)
            try:
                return await connection.fetch(query, *arguments)
            finally:
                await connection.close()

        return asyncio.run(fetch())

    def run(self, query, *arguments):
        """Calls a function of `control/db` in a transaction."""

        async def call():
            async with Database.open(self._database_url) as database, database.transaction() as connection:
                return await query(connection, *arguments)

        return asyncio.run(call())

    def replica(self):
        """A context manager for a second API server on the same database."""
        return _serving(self._database_url, self.api_key, self._log_file.with_name("replica.log"))

    def logs(self):
        return self._log_file.read_text(errors="replace")


def queue_create(http, headers=None, **fields):
    """Posts a create. If that is accepted, its sandbox waits for capacity in the state `creating`."""
    body = {"template": "base", "queue_timeout": "1h", **fields}
    headers = {"Content-Type": "application/json", "Prefer": "respond-async", **(headers or {})}
    return http.post("/v1/sandboxes", content=json.dumps(body), headers=headers)


@contextmanager
def running_api(data_dir):
    """Its log stays in `data_dir`."""
    _write_keys(data_dir / "keys")
    with (
        postgres("-c fsync=off") as database,
        _serving(database.url, Credential.API_KEY.new(), data_dir / "api.log") as api,
    ):
        _add_lost_node(api)
        yield api


@contextmanager
def _serving(database_url, api_key, log_file):
    with ExitStack() as stack:
        env = _environment(
            data_dir=log_file.parent,
            database_url=database_url,
            local_key_fingerprint=fingerprint(api_key).hex(),
            controller=_ANY_PORT,
            controller_listen=_ANY_PORT,
            object_store=log_file.parent / "objects",
            pool_size=0,
            queue_timeout_s=0,  # No room will ever come.
            package_mirrors="off",
            registry_aliases=hub_at(NO_HUB),
        )
        with socket.create_server(("127.0.0.1", 0)) as listener, log_file.open("w") as log:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            argv = [sys.executable, "-P", "-m", "space.api", str(listener.fileno())]
            process = subprocess.Popen(argv, env=env, pass_fds=[listener.fileno()], stdout=log, stderr=log)
        stack.callback(process.wait)
        stack.callback(process.kill)
        api = Api(url, api_key, process.pid, database_url, log_file)
        stack.enter_context(api.http)
        stack.enter_context(api.client)
        try:
            api.http.get("/healthz").raise_for_status()  # The socket holds this until the server has started.
        except httpx.HTTPError as error:
            raise AssertionError(f"the API server did not start:\n{api.logs()}") from error
        yield api


def _environment(**settings):
    variables = {f"SPACE_{name.upper()}": str(value) for name, value in settings.items()}
    return {"PATH": os.environ["PATH"], "SPACE_CONFIG": "/dev/null"} | variables


def _write_keys(directory):
    directory.mkdir()
    new_keyring(directory)
    for name in ("cluster.pem", "authority.pem"):
        (directory / name).write_bytes(b"".join(new_authority(name)))


def _add_lost_node(api):
    """Adds the rows that a node leaves behind. The server never dials a lost node."""
    api.sql(
        """
        WITH template AS (
            INSERT INTO templates (digest, manifest, min_disk_mib) VALUES ($1, $2, $3)
        ), name AS (
            INSERT INTO template_names (name, digest, organization_id) VALUES ('base', $1, $4)
        ), tag AS (
            INSERT INTO template_tags (name, tag, digest, organization_id) VALUES ('base', 'latest', $1, $4)
        )
        INSERT INTO nodes (name, ticket, incarnation, address, description, is_lost)
        VALUES ('lost', '', 'first', $5, $6, true)
        """,
        DIGEST,
        json.dumps(_BASE),
        _BASE["min_disk_mib"],
        UUID(int=0),  # Every organization.
        _ANY_PORT,
        json.dumps(_NODE),
    )
    # Listing the nodes makes the server read them again.
    assert [node["state"] for node in api.http.get("/v1/nodes").json()["data"]] == ["lost"]
