"""What commands refuse or warn of, with no server."""

import signal
import socket
from unittest import mock

import pytest
from typer.testing import CliRunner

from space.bench import run
from space.cli import local_server, main, mcp, policies
from space.host import server
from space.settings import load_settings


@pytest.fixture(autouse=True)
def _no_installation(monkeypatch, tmp_path):
    monkeypatch.setenv("SPACE_DATA_DIR", str(tmp_path))
    monkeypatch.setenv("SPACE_CONTEXT", "")


@pytest.mark.parametrize("option", ["--policy", "--default-policy"])
def test_a_bad_policy_is_reported_under_its_own_option(tmp_path, option):
    (file := tmp_path / "policy.json").write_text("[]")
    done = CliRunner().invoke(
        main.build_app(), ["template", "build", "mine", str(tmp_path), option, str(file)]
    )
    assert f"Invalid value for {option}: " in done.output


@pytest.mark.parametrize(("context", "is_run"), [("prod", False), ("local", True)])
def test_bench_is_for_this_machine(monkeypatch, context, is_run):
    monkeypatch.setattr(run, "benchmark", benchmark := mock.Mock(side_effect=SystemExit(0)))
    monkeypatch.setattr(signal, "signal", mock.Mock())
    done = CliRunner().invoke(main.build_app(), ["--context", context, "bench"])
    assert benchmark.called == is_run
    assert ("for this machine's server" in done.output) != is_run


@pytest.mark.parametrize(
    ("text", "entries"),
    [
        ("a.test , b.test", ["a.test", "b.test"]),
        ("a.test:80,443,b.test:1,2 ", ["a.test:80,443", "b.test:1,2"]),
        ("[2001:db8::1]:80,443,192.0.2.1", ["[2001:db8::1]:80,443", "192.0.2.1"]),
    ],
)
def test_flags_and_settings_split_a_list_alike(text, entries):
    assert policies.split([text]) == entries
    assert [str(each) for each in load_settings(egress_ceiling=text).egress_ceiling] == entries


@pytest.mark.parametrize(
    ("listen", "has_tls", "warns"),
    [("192.0.2.1", False, True), ("192.0.2.1", True, False), ("127.0.0.1", False, False)],
)
def test_up_warns_of_listening_beyond_loopback_without_tls(monkeypatch, capsys, listen, has_tls, warns):
    for name in ("up", "describe"):
        monkeypatch.setattr(server, name, mock.MagicMock())
    settings = mock.MagicMock(listen=load_settings(listen=listen).listen, tls_files=has_tls)
    local_server.start(settings, assume_yes=True)
    assert ("without TLS" in "".join(capsys.readouterr())) == warns


@pytest.mark.parametrize(("listen", "warns"), [("192.0.2.1", True), ("::1", False), (None, False)])
def test_mcp_warns_of_listening_beyond_loopback(monkeypatch, capsys, listen, warns):
    monkeypatch.setattr(socket, "create_server", mock.MagicMock())
    mcp._endpoint(listen, None, "token", [])
    assert ("without TLS" in capsys.readouterr().err) == warns
