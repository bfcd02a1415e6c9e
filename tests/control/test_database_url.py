import pytest
from hypothesis import given
from hypothesis import strategies as st

from space.control.db.url import DatabaseServer, DatabaseUrl
from space.host.database_access import endpoints
from space.model.errors import HostError
from space.settings import Settings

URL = "postgresql://space:hunter2@db.example.com/space"
DB = DatabaseServer("db.example.com", 5432)


@pytest.mark.parametrize(
    ("text", "servers", "sslmode"),
    [
        (f" {URL}\r\n", [DB], "prefer"),
        (f"{URL}?sslmode=require&channel_binding=require", [DB], "verify-full"),
        (f"{URL}?sslmode=require&channel_binding=prefer&options=endpoint%3Dep-1", [DB], "require"),
        (f"{URL}?sslmode=require&supa=base-pooler.x&keepalives=1&", [DB], "require"),
        (f"{URL}?sslrootcert=/certs/global-bundle.pem", [DB], "require"),
        (f"{URL}?ssl=true", [DB], "require"),
        ("postgres://u.ref:p@db.example.com:6543/d", [DatabaseServer(DB.host, 6543)], "prefer"),
        ("postgres://u:p@db.example.com,[::1]:7/d", [DB, DatabaseServer("::1", 7)], "prefer"),
        ("postgres://u:p@/d?host=/cloudsql/p:r:i", [DatabaseServer("/cloudsql/p:r:i", 5432)], "prefer"),
        ("postgres://u@%2Frun%2Fpg:7/d?sslmode=disable", [DatabaseServer("/run/pg", 7)], "disable"),
        ("sslmode=verify-ca hostaddr=10.0.0.3 port = 7 user=u", [DatabaseServer("10.0.0.3", 7)], "verify-ca"),
    ],
)
def test_what_providers_print_is_understood(text, servers, sslmode):
    url = DatabaseUrl.parse(text)
    assert (list(url.servers), url.sslmode) == (servers, sslmode)
    assert DatabaseUrl.parse(url.with_files({})) == url


@pytest.mark.parametrize(
    ("text", "user", "password"),
    [
        ("postgres://u:a%2Fb%25+c@h/d", "u", "a/b%+c"),
        ("postgres://u@server:[a#b?c@d:e]@h/d", "u@server", "[a#b?c@d:e]"),
        (r"host=h user=u password='a b\'c=\\'", "u", "a b'c=\\"),
    ],
)
def test_a_password_may_hold_anything(text, user, password):
    parameters = DatabaseUrl.parse(DatabaseUrl.parse(text).with_files({})).parameters
    assert (parameters["user"], parameters["password"], parameters["host"]) == (user, password, "h")


@pytest.mark.parametrize(("given_s", "used_s"), [("", 10), ("3", 3), ("0", 30), ("600", 30)])
def test_the_wait_for_a_connection_is_bounded(given_s, used_s):
    assert DatabaseUrl.parse(f"{URL}?connect_timeout={given_s}").connect_timeout_s == used_s


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("mysql://u:hunter2@h/d", "must look like"),
        ("postgres://u:hunter2/x@h/d", "%2F"),
        ("postgres://u:12/hunter2@h/d", "%2F"),
        ("postgres://u:12/?hunter2=x@h/d", "%2F"),
        ("postgres://u:hunter2@h:99999/d", "a port must be"),
        ("postgres://u:hunter2@/d", "names no host"),
        (f"{URL}?host=a,b,c&port=1,2", "one for each host"),
        (f"{URL}?hostaddr=10.0.0.3", "not both"),
        (f"{URL}?sslmode", "must look like"),
        (f"{URL}?sslmode=verify_full", "sslmode must be"),
        (f"{URL}?sslMode=verify-full", "parameter sslMode"),
        (f"{URL}?require_auth=scram-sha-256", "parameter require_auth"),
        (f"{URL}?sslcrldir=/crl", "parameter sslcrldir"),
        (f"{URL}?gssencmode=require", "gssencmode must be"),
        (f"{URL}?target_session_attrs=standby", "target_session_attrs must be"),
        (f"{URL}?sslmode=prefer&sslrootcert=system", "ignores sslrootcert"),
        (f"{URL}?sslmode=disable&channel_binding=require", "ignores channel_binding"),
        (f"{URL}?sslmode=verify-ca", "needs sslrootcert"),
        (f"{URL}?sslcrl=/crl.pem", "needs sslrootcert"),
        (f"{URL}?sslrootcert=ca.pem", "absolute path"),
        (f"{URL}?sslrootcert=/absent.pem", "sslrootcert names: No such file"),
        (f"{URL}?connect_timeout=soon", "whole number"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(text, complaint, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(HostError, match=complaint) as raised:
        DatabaseUrl.parse(text).tls()
    assert "hunter2" not in raised.value.message


@given(st.text(":/@?#[]%&=, '\\a1"), st.text(":/@?#[]%&=, '\\a1"))
def test_no_error_quotes_a_password(before, after):
    try:
        shown = repr(DatabaseUrl.parse(f"postgresql://u:{before}hunter2{after}@h/d").sslmode)
    except HostError as error:
        shown = error.message
    assert "hunter2" not in shown


def test_sandboxes_are_kept_from_every_server():
    url = "postgresql://u:p@192.0.2.1,127.0.0.1:7,%2Frun/d"
    assert endpoints(Settings(database_url=url)) == ["192.0.2.1:5432", ":7"]
