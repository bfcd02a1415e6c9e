import os

import pytest

from space.model.errors import HostError
from space.settings import load_settings


@pytest.fixture
def config(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("SPACE_")]:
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
        ("[[pools]]\nsize = 1\nmemory = 512", "unknown setting pools.0.memory"),
        ("[[pools]]\nsize = 1\ntemplate = 'a/b'", "pools.0.template"),
        ("runtime_alias = ['qemu']", "ASKED=GIVEN"),
        ("object_store = 'https://example.com/bucket'", "object_store: must look like s3://"),
        ("s3_endpoint = 'https://user:pw@s3.example.com'", "s3_endpoint: .* no user"),
        ("gvisor_sha512 = 'abc'", "gvisor_sha512: must be 128"),
        ("s3_access_key_id = 'alone'", "give both, or neither"),
    ],
)
def test_a_bad_setting_is_named(config, text, words):
    config.write_text(text)
    with pytest.raises(HostError, match=words):
        load_settings()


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
