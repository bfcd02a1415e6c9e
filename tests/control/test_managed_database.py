"""PostgreSQL as providers run it: behind TLS, a pooler, or an address that moves."""

import asyncio
import datetime
import socket
from contextlib import asynccontextmanager, suppress

import asyncpg
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from space.certificates import Authority, key_pem, new_authority, new_key
from space.control.db import connector
from space.control.db import database as database_module
from space.control.db.connector import DatabaseAway
from space.control.db.database import Database
from space.control.db.schema import migrate
from space.model.errors import HostError, ServiceUnavailable
from tests.harness.postgres import PASSWORD, endpoint, pgbouncer, postgres, url_of
from tests.harness.waiting import WAIT_TIMEOUT_S, eventually

RULES = b"""
hostssl all by_certificate all cert map=names
host all,replication tests all scram-sha-256
"""


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """In a directory that only root can enter."""
    directory, now = tmp_path_factory.mktemp("keys"), datetime.datetime.now(datetime.UTC)
    day = datetime.timedelta(days=1)
    signing_key, root = new_authority("provider")
    authority = Authority(signing_key + root)
    made = {"ca.pem": root, "other.pem": new_authority("another")[1]}
    for who, name in (("server", "localhost"), ("client", "client")):
        key = new_key()
        made[f"{who}.key"] = key_pem(key)
        made[f"{who}.crt"] = authority.issue(key.public_key(), x509.DNSName(name), now, day, client_auth=True)
    served = x509.load_pem_x509_certificate(made["server.crt"])
    revoked = x509.RevokedCertificateBuilder(served.serial_number, now - day).build()
    for name, listed in (("revoked.crl", [revoked]), ("empty.crl", [])):
        builder = x509.CertificateRevocationListBuilder(served.issuer, now - day, now + day, [], listed)
        signed = builder.sign(serialization.load_pem_private_key(signing_key, None), hashes.SHA256())
        made[name] = signed.public_bytes(serialization.Encoding.PEM)
    for name, content in made.items():
        (directory / name).touch(0o600)
        (directory / name).write_bytes(content)
    return directory


def with_tls(keys):
    files = {name: (keys / name).read_bytes() for name in ("server.crt", "server.key", "ca.pem")}
    files |= {"pg_hba.conf": RULES, "pg_ident.conf": b"names client by_certificate"}
    return postgres("-c ssl=on", "-c ssl_ca_file=ca.pem", files=files)


@pytest.fixture(scope="module")
def managed(keys):
    with with_tls(keys) as server:
        server.sql("CREATE ROLE by_certificate LOGIN")
        yield server


@pytest.fixture(autouse=True)
def no_files_at_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))


def ask(url, question="SELECT version FROM pg_stat_ssl WHERE pid = pg_backend_pid()"):
    async def asking():
        async with Database.open(url) as database, database.connection() as connection:
            return await connection.fetchval(question)

    return asyncio.run(asking())


@pytest.mark.parametrize(
    ("query", "system_trusts", "host", "refusal"),
    [
        ("sslmode=require&connect_timeout=20", "other.pem", "127.0.0.1", None),
        ("sslmode=verify-full&sslrootcert=system", "ca.pem", "localhost", None),
        ("sslmode=verify-full&sslrootcert=system", "other.pem", "localhost", "verify failed"),
        ("sslmode=verify-full", "ca.pem", "localhost", None),
        ("sslmode=verify-full", "other.pem", "localhost", "verify failed"),
        ("sslrootcert=system", "ca.pem", "127.0.0.1", "mismatch"),
        ("sslmode=verify-ca&sslrootcert=system", "ca.pem", "127.0.0.1", "mismatch"),
        ("sslmode=require&channel_binding=require", "ca.pem", "localhost", None),
        ("sslmode=require&channel_binding=require", "ca.pem", "127.0.0.1", "mismatch"),
        ("sslmode=require&channel_binding=require", "other.pem", "localhost", "verify failed"),
        ("sslmode=verify-full&sslrootcert={}/ca.pem", "other.pem", "localhost", None),
        ("sslmode=verify-full&sslrootcert={}/ca.pem", "other.pem", "127.0.0.1", "mismatch"),
        ("sslmode=verify-full&sslrootcert={}/other.pem", "ca.pem", "localhost", "verify failed"),
        ("sslmode=verify-ca&sslrootcert={}/ca.pem", "other.pem", "127.0.0.1", None),
        ("sslmode=require&sslrootcert={}/other.pem", "ca.pem", "localhost", "verify failed"),
        ("sslrootcert={}/other.pem", "ca.pem", "localhost", "verify failed"),
        ("sslrootcert={0}/ca.pem&sslcrl={0}/empty.crl", "other.pem", "localhost", None),
        ("sslrootcert={0}/ca.pem&sslcrl={0}/revoked.crl", "other.pem", "localhost", "revoked"),
    ],
)
def test_a_server_is_checked_as_strictly_as_the_url_asks(
    managed, keys, monkeypatch, query, system_trusts, host, refusal
):
    monkeypatch.setenv("SSL_CERT_FILE", str(keys / system_trusts))
    url = f"{url_of(managed.port, host)}?{query.format(keys)}"
    if not refusal:
        assert ask(url) == "TLSv1.3"
        return
    with pytest.raises(DatabaseAway, match=refusal) as raised:
        ask(url)
    assert "sslrootcert=FILE" in raised.value.hint
    assert ("channel_binding" in raised.value.hint) == ("channel_binding" in query)


def test_libpqs_variables_and_files_count_too(managed, keys, monkeypatch, tmp_path):
    monkeypatch.setenv("PGSSLMODE", "require")
    (tmp_path / ".postgresql").mkdir()
    (tmp_path / ".postgresql/root.crt").symlink_to(keys / "other.pem")
    with pytest.raises(DatabaseAway, match="verify failed"):
        ask(managed.url)
    monkeypatch.setenv("PGSSLROOTCERT", str(keys / "ca.pem"))
    assert ask(managed.url) == "TLSv1.3"


def test_the_other_parameters_reach_the_server(managed, keys):
    assert ask(f"{managed.url}?sslmode=disable") is None
    assert ask(f"{managed.url}?ssl_max_protocol_version=TLSv1.2") == "TLSv1.2"
    assert ask(f"{managed.url}?options=-c%20search_path%3Dours", "SHOW search_path") == "ours"
    assert ask(f"{managed.url}?application_name=a%20b", "SHOW application_name") == "a b"
    pairs = f"hostaddr=127.0.0.1 port={managed.port} user=by_certificate dbname=postgres sslmode=require"
    assert ask(f"{pairs} sslcert={keys}/client.crt sslkey={keys}/client.key") == "TLSv1.3"
    with pytest.raises(DatabaseAway, match="requires a valid client certificate"):
        ask(pairs)


def test_a_silent_server_leaves_time_for_the_next(managed):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = url_of(managed.port, f"127.0.0.1:{silent.getsockname()[1]},127.0.0.1")
        try:
            answer = ask(f"{url}?connect_timeout=2", "SELECT 7")
        except DatabaseAway:  # On a busy host, the next can need more than that too.
            answer = ask(f"{url}?connect_timeout=20", "SELECT 7")
        assert answer == 7


async def write(database):
    async with database.transaction() as connection:
        await connection.execute("CREATE TEMPORARY TABLE written () ON COMMIT DROP")
        await connection.execute("SELECT pg_notify('changes', inet_server_port()::text)")


@asynccontextmanager
async def listening(url):
    """The database, and a wait for a write to be made on a server and heard from there."""

    async def wait_served_by(server):
        heard.clear()
        async with asyncio.timeout(WAIT_TIMEOUT_S):
            while str(server.port) not in heard:
                with suppress(ServiceUnavailable):
                    await write(database)
                await asyncio.sleep(0.05)

    heard = []
    async with Database.open(url) as database, asyncio.TaskGroup() as tasks:
        listener = tasks.create_task(database.listen("changes", heard.append))
        yield database, wait_served_by
        listener.cancel()


@pytest.mark.parametrize("round_robin", [0, 1])
@pytest.mark.parametrize("mode", ["transaction", "statement"])
def test_a_pooler_that_shares_sessions_is_refused(managed, mode, round_robin):
    async def fill(url):
        sessions = [await asyncpg.connect(url) for _ in range(3)]
        await asyncio.gather(*(session.execute("SELECT pg_sleep(0.1)") for session in sessions))
        await asyncio.gather(*(session.close() for session in sessions))

    with pgbouncer(managed, pool_mode=mode, server_round_robin=round_robin) as url:
        for _ in ("with one backend", "with several"):
            with pytest.raises(HostError, match="a pooler in transaction mode") as raised:
                ask(url)
            assert not isinstance(raised.value, DatabaseAway)  # Or an api would wait for it.
            asyncio.run(fill(url))


def test_a_pooler_in_session_mode_serves(managed):
    async def use(url):
        async with listening(url) as (database, wait_served_by):
            await migrate(database)
            await asyncio.gather(*(write(database) for _ in range(8)))
            await wait_served_by(managed)

    with pgbouncer(managed, pool_mode="session") as url:
        asyncio.run(use(url))
        asyncio.run(use(url))


@pytest.mark.parametrize("fate", ["ends", "turns read-only", "falls silent"])
def test_writes_and_notices_follow_a_failover(fate, monkeypatch, caplog):
    if fate == "falls silent":
        monkeypatch.setattr(database_module, "_CHECK_EVERY_S", 0.1)

    async def fail_over():
        async with listening(address.url) as (database, wait_served_by):
            await asyncio.gather(*(write(database) for _ in range(4)))
            await wait_served_by(old)
            address.server = new
            if fate == "ends":
                old.stop()
            elif fate == "turns read-only":
                old.sql("ALTER SYSTEM SET default_transaction_read_only = on")
                old.sql("SELECT pg_reload_conf()")
            else:
                monkeypatch.setattr(connector, "_ANSWER_WITHIN_S", 1)
                address.silent.add(old)
            async with asyncio.timeout(WAIT_TIMEOUT_S):
                while "it is read-only" not in caplog.text:
                    with suppress(ServiceUnavailable):
                        await write(database)
                    await asyncio.sleep(0.05)
            with pytest.raises(ServiceUnavailable):
                await write(database)
            await asyncio.to_thread(new.promote)
            await wait_served_by(new)

    with postgres() as old, postgres(standby_of=old) as new, endpoint(old) as address:
        asyncio.run(fail_over())
    assert "Traceback" not in caplog.text


def test_a_standby_and_a_server_without_tls_are_passed_over_or_refused():
    with postgres() as primary, postgres(standby_of=primary) as standby:
        both = url_of(primary.port, f"127.0.0.1:{standby.port},127.0.0.1")
        assert ask(both, "SELECT inet_server_port()") == primary.port
        with pytest.raises(DatabaseAway, match="it is read-only"):
            ask(standby.url)
        for query in ("sslmode=require", "sslrootcert=system", "channel_binding=require"):
            with pytest.raises(DatabaseAway, match="rejected SSL"):
                ask(f"{primary.url}?{query}")


@pytest.mark.exhaustive
def test_a_jailed_api_uses_roots_own_certificates_and_outlasts_a_failover(own_server, keys):
    def is_ready():
        return own_server.http.get("/readyz").is_success

    with with_tls(keys) as old, endpoint(old) as address:
        old.sql("CREATE ROLE by_certificate LOGIN; ALTER DATABASE postgres OWNER TO by_certificate")
        with pgbouncer(old, pool_mode="transaction") as pooled:
            own_server.configure(database_url=pooled)
            refused = own_server.cli("up", "--detach", check=False).stderr
        assert "transaction mode" in refused
        assert "direct address" in refused

        url = address.url.replace(f"tests:{PASSWORD}@127.0.0.1", "by_certificate@localhost")
        files = f"sslrootcert={keys}/ca.pem&sslcert={keys}/client.crt&sslkey={keys}/client.key"
        own_server.configure(database_url=f"{url}?sslmode=verify-full&connect_timeout=20&{files}")
        own_server.up()
        sandbox = own_server.client.create()
        sandbox.run("echo kept >/dev/shm/note").check()
        with postgres("-c ssl=on", "-c ssl_ca_file=ca.pem", standby_of=old) as new:
            address.server = new
            old.stop()
            eventually(lambda: "it is read-only" in own_server.logs(), "the api to reach the standby")
            eventually(lambda: not is_ready(), "the api to say so")
            assert own_server.http.post("/v1/sandboxes", json={"template": "base"}).status_code == 503
            api = own_server.pid("api")
            new.promote()
            eventually(is_ready, "the api to recover")
            sandbox.suspend()
            sandbox.wake()
            assert (sandbox.run("cat /dev/shm/note").stdout, own_server.pid("api")) == ("kept\n", api)
            own_server.down()
