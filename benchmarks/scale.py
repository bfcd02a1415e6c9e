"""A real api and PostgreSQL, with 200 SIMULATED workers: what grows from 100 sandboxes to 10,000."""

import asyncio
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import asyncpg
import httpx

from space import Client
from space.certificates import new_authority
from space.cli.output import print_table
from space.control.keyring import Keyring
from space.model.credentials import Credential
from space.model.errors import SpaceError
from tests.harness.loopback import free_port
from tests.harness.postgres import external_database
from tests.harness.server import SPACE
from tests.harness.waiting import eventually

NODES, SIZES, SAMPLES = 200, (100, 1000, 10_000), 200
# PostgreSQL's counters lag by up to 10 s.
SETTLE_S, IDLE_S = 12, 40
API_LOG = Path("build/scale.log")

_COUNTERS = """
    SELECT xact_commit + xact_rollback, tup_returned + tup_fetched, blks_hit + blks_read
    FROM pg_stat_database WHERE datname = current_database()
"""


def sql(url, query):
    async def ask():
        connection = await asyncpg.connect(url)
        try:
            return await connection.fetchrow(query)
        finally:
            await connection.close()

    return asyncio.run(ask())


def start(stack, database_url):
    keys = Path(stack.enter_context(tempfile.TemporaryDirectory()), "keys")
    keys.mkdir()
    (keys / "api-key").write_text(key := Credential.API_KEY.new())
    (keys / "secrets.json").write_bytes(Keyring().with_new_key().encode())
    for name in ("cluster.pem", "authority.pem"):
        (keys / name).write_bytes(b"".join(new_authority(name)))
    controller, port = f"127.0.0.1:{free_port()}", free_port()
    settings = {"config": "/dev/null", "data_dir": keys.parent, "database_url": database_url, "port": port}
    settings |= {
        "controller": controller,
        "controller_listen": controller,
        "object_store": keys.parent,
        "pool_size": 0,
    }
    env = os.environ | {f"SPACE_{name.upper()}": str(value) for name, value in settings.items()}

    def run(*argv, **options):
        process = stack.enter_context(subprocess.Popen(argv, env=env, text=True, **options))
        stack.callback(process.kill)
        return process

    def nodes():
        with suppress(SpaceError):
            return [node.state for node in client.nodes.list()]

    API_LOG.parent.mkdir(exist_ok=True)
    print(f"The api logs to {API_LOG}", file=sys.stderr)
    run(*SPACE, "serve", "api", stderr=stack.enter_context(API_LOG.open("w")))
    client = stack.enter_context(Client(f"http://127.0.0.1:{port}", key))
    eventually(lambda: nodes() == [], "the api")
    with run(sys.executable, "-m", "benchmarks.simulated", stdin=subprocess.PIPE).stdin as invitations:
        invitations.writelines(f"{client.nodes.invite(f'simulated-{number}')}\n" for number in range(NODES))
    eventually(lambda: nodes() == ["ready"] * NODES, "the simulated workers")
    headers = {"Authorization": f"Bearer {key}"}
    return client, stack.enter_context(
        httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, trust_env=False)
    )


def measure(client, http, database_url):
    samples = []
    for _ in range(SAMPLES):
        began = time.perf_counter()
        sandbox = client.create()
        samples.append((time.perf_counter() - began) * 1000)
        sandbox.delete()
    sql(database_url, "VACUUM ANALYZE")  # Or autovacuum's own work would be counted.
    pages = []
    for _ in range(SAMPLES // 4):
        began = time.perf_counter()
        assert len(http.get("/v1/sandboxes?limit=100").json()["data"]) == 100
        pages.append((time.perf_counter() - began) * 1000)
    time.sleep(SETTLE_S)
    before = sql(database_url, _COUNTERS)
    time.sleep(IDLE_S)
    load = [(now - then) / IDLE_S for then, now in zip(before, sql(database_url, _COUNTERS), strict=True)]
    return (
        statistics.median(samples),
        statistics.quantiles(samples, n=10)[-1],
        statistics.median(pages),
        *load,
    )


def main():
    with ExitStack() as stack:
        database_url = stack.enter_context(external_database())
        (client, http), made, columns = start(stack, database_url), 0, []
        for size in SIZES:
            while made < size:
                made += len(client.create_many(min(250, size - made)))
            assert sum(node.sandboxes for node in client.nodes.list()) == size
            columns.append(measure(client, http, database_url))
    names = (
        "Create p50, ms",
        "Create p90, ms",
        "List of the first 100, ms",
        "Idle transactions/s",
        "Idle rows read/s",
        "Idle blocks read/s",
    )
    rows = list(zip(names, *columns, strict=True))
    print_table(
        [
            (f"{NODES} simulated workers", *(f"{size:,} sandboxes" for size in SIZES), "Ratio"),
            *((name, *(f"{each:.1f}" for each in row), f"{row[-1] / row[0]:.2f}") for name, *row in rows),
        ]
    )
    return any(most > math.log(SIZES[2], SIZES[0]) * few or most > 1.5 * more for _, few, more, most in rows)


if __name__ == "__main__":
    sys.exit(main())
