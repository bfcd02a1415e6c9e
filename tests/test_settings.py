import os
import re
from pathlib import Path

import pytest

import space
from space.model.errors import HostError
from space.settings import Settings, load_settings


@pytest.fixture
def config(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("SPACE_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    path = tmp_path / "space.toml"
    path.touch()
    monkeypatch.setenv("SPACE_CONFIG", str(path))
    return path


def test_flags_beat_variables_which_beat_the_file(config, monkeypatch):
    config.write_text("port = 1\npool_size = 1\ndisk_reserve_mib = 1\n")
    monkeypatch.setenv("SPACE_PORT", "2")
    monkeypatch.setenv("SPACE_POOL_SIZE", "2")
    settings = load_settings(port=3, pool_size=None)
    assert (settings.port, settings.pool_size, settings.disk_reserve_mib) == (3, 2, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_file_may_be_saved_as_editors_do(config, encoding, newline):
    config.write_bytes(f"Pool-Size = 5{newline}[[pools]]{newline}size = 3".encode(encoding))
    settings = load_settings()
    assert (settings.pool_size, settings.pools[0].size) == (5, 3)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("port = ", "not valid TOML"),
        ("port = 70000", "setting port: .* 65535"),
        ("pool_sise = 1", "unknown setting pool_sise"),
        ("pool_size = 1\nPool-Size = 2", "pool_size is given twice"),
        ("[egress_profiles]\negress_celing = ['a.example']", "egress_celing is in the table egress_profiles"),
        ("[egress]\nceiling = ['a.example']", "unknown setting egress"),
        ("[[pools]]\nsize = 1\nmemory = 512", "unknown setting pools.0.memory"),
        ("[[pools]]\nsize = 1\ntemplate = 'a/b'", "pools.0.template"),
        ("runtime_alias = ['qemu']", "ASKED=GIVEN"),
        ("object_store = 'https://example.com/bucket'", "object_store: must look like s3://"),
        ("s3_endpoint = 'https://user:pw@s3.example.com'", "s3_endpoint: .* no user"),
        ("registry_mirrors = ['https://me:pw@a.example']", "registry_mirrors: .* no login"),
        ("proxy_trusted_destinations = ['10.0.0.0/8']", "give names, not addresses"),
        ("gvisor_sha512 = 'abc'", "gvisor_sha512: must be 128"),
        ("s3_access_key_id = 'alone'", "give both, or neither"),
    ],
)
def test_a_bad_setting_is_named(config, text, words):
    config.write_text(text)
    with pytest.raises(HostError, match=words):
        load_settings()


@pytest.mark.parametrize(
    "table",
    [
        "[egress_profiles]",
        "[registry_aliases]",
        "[runtime_alias]",
        "[package_mirrors]",
        "[kubernetes_pod]",
        "[kubernetes_pod.nodeSelector]",
        "[[kubernetes_pod.tolerations]]",
        "[[egress_ceiling]]",
        "[[pools]]",
        "[server]",
    ],
)
def test_no_setting_is_lost_in_a_table(config, table):
    for name in Settings.model_fields.keys() - ({"runtime"} if table == "[[pools]]" else set()):
        config.write_text(f"{table}\n{name} = ['a.example']")
        with pytest.raises(HostError, match=f"setting {name} is in the table {table.strip('[]')},"):
            load_settings()


def test_tables_keep_their_own_keys(config):
    config.write_text(
        "egress_ceiling = [{domain = 'a.example', ports = [22]}]\n"
        "[egress_profiles]\nmirrors = ['a.example']\npypi_mirrors = ['b.example']\n"
        "[kubernetes_pod]\nruntimeClassName = 'runc'\n"
        "[[pools]]\nsize = 1\nruntime = 'gvisor'\nmemory_mib = 512\ndisk_mib = 512"
    )
    settings = load_settings()
    assert list(settings.egress_profiles) == ["mirrors", "pypi_mirrors"]
    assert (settings.runtime, settings.pools[0].runtime) == ("auto", "gvisor")


@pytest.mark.parametrize(
    ("variable", "meant"),
    [
        ("SPACE_EGRESS_CELING", "SPACE_EGRESS_CEILING"),
        ("SPACE_EGRESS-CEILING", "SPACE_EGRESS_CEILING"),
        ("SPACE_EGRESS_CEILING_HOSTS", "SPACE_EGRESS_CEILING"),
        ("space_minimum_isolation", "SPACE_MIN_ISOLATION"),
        ("SPACE_CONFIG_FILE", "SPACE_CONFIG"),
    ],
)
def test_a_misspelt_variable_is_named_without_its_value(config, monkeypatch, variable, meant):
    monkeypatch.setenv(variable, "hunter2")
    with pytest.raises(HostError) as refused:
        load_settings()
    assert refused.value.message == f"unknown setting {variable}"
    assert refused.value.hint == f"Did you mean {meant}?"


def test_variables_that_are_no_settings_are_left_alone(config, monkeypatch):
    sources = (path.read_text() for path in Path(space.__file__).parent.rglob("*.py"))
    ours = {name for text in sources for name in re.findall(r"\bSPACE_([A-Z0-9_]+)", text)}
    others = ours - {name.upper() for name in Settings.model_fields} - {"CONFIG"}
    assert "API_URL" in others
    for name in (*others, "ID", "HOST", "API_PORT", "SERVICE_HOST"):
        monkeypatch.setenv(f"SPACE_{name}", "1")
    assert load_settings().port == 8080


def test_brackets_may_begin_a_list_or_an_ipv6_address(config, monkeypatch):
    monkeypatch.setenv("SPACE_RUNTIME_ALIAS", '["firecracker=qemu"]')
    monkeypatch.setenv("SPACE_CONTROLLER", "[fd00::1]:7070")
    settings = load_settings()
    assert (settings.runtime_alias, settings.controller) == ({"firecracker": "qemu"}, ["[fd00::1]:7070"])


def test_services_get_the_same_settings_and_no_secret(config, monkeypatch):
    config.write_text(
        "database_url = 'postgresql://u:hunter2@db.example.com/x'\n"
        "runtime_alias = {FC = 'qemu'}\n[[pools]]\nsize = 3\nvcpu = 2"
    )
    settings = load_settings()
    assert "hunter2" not in f"{settings!r} {settings.as_environment()}"
    for name, value in settings.as_environment().items():
        monkeypatch.setenv(name, value)
    assert load_settings() == settings.model_copy(update={"database_url": None})
    assert settings.runtime_alias == {"firecracker": "qemu"}


def test_the_usual_proxy_variables_count_in_either_case(config, monkeypatch):
    assert load_settings().proxies.variables == {}
    monkeypatch.setenv("HTTPS_PROXY", "me:hunter2@upper:1")
    monkeypatch.setenv("NO_PROXY", "*.example.com, ::1")
    settings = load_settings()
    variables = settings.proxies.variables
    assert variables["http_proxy"] == variables["https_proxy"] == "http://me:hunter2@upper:1"
    assert variables["no_proxy"] == "localhost,127.0.0.1,example.com"
    assert "hunter2" not in f"{settings!r} {settings.proxies!r} {settings.as_environment()}"
    monkeypatch.setenv("https_proxy", "http://lower:2")
    monkeypatch.setenv("HTTP_PROXY", "http://plain:3")
    proxies = load_settings().proxies
    assert (proxies.https.host, proxies.http.host) == ("lower", "plain")

    config.write_text(
        "https_proxy = 'filed:4'\nhttp_proxy = 'off'\nproxy_trusted_destinations = ['*', 'a.b:22']"
    )
    settings = load_settings()
    assert (settings.proxies.https.host, settings.proxies.http) == ("filed", None)
    for name, value in (settings.as_environment() | settings.proxy_environment()).items():
        monkeypatch.setenv(name, value)
    assert load_settings().proxies == settings.proxies


@pytest.mark.parametrize("url", ["socks5://me:hunter2@a:1", "https://me:hunter2@a:1", "me:hunter2@a:99999"])
def test_a_proxy_that_cannot_be_used_is_refused_without_its_password(config, monkeypatch, url):
    monkeypatch.setenv("HTTPS_PROXY", url)
    with pytest.raises(HostError, match=r"setting https_proxy: .*off") as refused:
        load_settings()
    assert "hunter2" not in refused.value.message
    config.write_text("https_proxy = 'off'")
    assert load_settings().proxies.variables == {}


def test_mirrors_are_read_as_docker_has_them(config, monkeypatch):
    monkeypatch.setenv(
        "SPACE_REGISTRY_MIRRORS", "mirror.gcr.io, http://10.0.0.1:5000/,https://a.example/hub/v2/"
    )
    expected = ["https://mirror.gcr.io", "http://10.0.0.1:5000", "https://a.example/hub"]
    assert load_settings().registry_mirrors == expected
