"""What a guest can make a download write."""

import io
import os
import tarfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from space import Client, InvalidRequest, Sandbox
from space.cli import file_locations
from space.cli import files as cli
from space.client.unpacking import Unpacker
from space.model.errors import GuestError
from space.model.limits import DEFAULT_MAX_DOWNLOAD_BYTES, MIB
from tests.harness.oci import layer
from tests.harness.scripted import answer_with, reply


def header(name, size):
    member = tarfile.TarInfo(name)
    member.size = size
    return member.tobuf(tarfile.PAX_FORMAT)


def archive(*sizes):
    made = io.BytesIO()
    with tarfile.open(fileobj=made, mode="w") as tar:
        for number, size in enumerate(sizes):
            member = tarfile.TarInfo(str(number))
            member.size = size
            tar.addfile(member, io.BytesIO(bytes(size)))
    return made.getvalue()


@pytest.fixture
def sending(monkeypatch):
    """Makes a sandbox that describes every path in one way, and sends one body for it."""

    def make(kind, body, claimed_bytes=0):
        entry = {
            **dict.fromkeys(("path", "name"), "it"),
            **dict.fromkeys(("modified_at", "symlink_target")),
            "file_type": kind,
            "leads_to_directory": kind == "directory",
            "size_bytes": claimed_bytes,
            "mode": 0o644,
            "owner_uid": 0,
            "owner_gid": 0,
        }

        def answer(request):
            return reply({"entry": entry}) if request.url.endswith(":stat") else reply(body, etag="1")

        answer_with(monkeypatch, answer)
        return Sandbox("sb_1", Client("http://127.0.0.1", "key"))

    return make


@pytest.mark.parametrize("kind", ["directory", "file"])
def test_what_is_past_the_default_is_refused_before_it_is_written(sending, tmp_path, kind):
    size = DEFAULT_MAX_DOWNLOAD_BYTES + 1
    with pytest.raises(GuestError, match=f"more than {size - 1} bytes.*max_bytes.*--max-size"):
        sending(kind, header("large", size), size).files.download("it", tmp_path / "it")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("kind", "body"), [("directory", archive(2, 2)), ("file", b"1234")], ids=["d", "f"])
def test_the_caller_sets_the_limit_whatever_size_the_guest_claims(sending, tmp_path, kind, body):
    files = sending(kind, body).files
    with pytest.raises(GuestError, match="more than 3 bytes"):
        files.download("it", tmp_path / "it", max_bytes=3)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) <= 3
    with pytest.raises(InvalidRequest, match="negative"):
        files.download("it", tmp_path / "it", max_bytes=-1)
    for enough in (4, None):
        files.download("it", tmp_path / "it", max_bytes=enough)


def test_cp_takes_the_limit_as_a_size(sending, tmp_path, monkeypatch):
    monkeypatch.setattr(file_locations, "connected", lambda _: sending("directory", archive(MIB, 1)))

    def cp(*arguments):
        return CliRunner().invoke(cli.app, ["cp", *arguments])

    assert f"more than {MIB} bytes" in str(cp("box:it", str(tmp_path), "--max-size", "1M").exception)
    for enough in (["--max-size", "2M"], []):
        assert cp("box:it", str(tmp_path), *enough).exit_code == 0
    for arguments in (
        ["box:it", str(tmp_path), "--max-size", "lots"],
        ["box:it", "-", "--max-size", "1M"],
        [str(tmp_path), "box:it", "--max-size", "1M"],
    ):
        assert "Invalid value for --max-size" in cp(*arguments).output


def test_links_that_could_lead_outside_are_left_out_on_request(sending, tmp_path):
    inside = {"near": "file", "a/up": "../file", "a/b/far": "../.././a/up", "a/top": ".."}
    outside = {"absolute": "/file", "out": "../file", "a/out": "../../file", "through": "a/top/../file"}
    body = layer("file", *(f"{name} -> {target}" for name, target in (inside | outside).items()))

    def links_after(name, **options):
        sending("directory", body).files.download("it", top := tmp_path / name, **options)
        return {str(each.relative_to(top)) for each in top.rglob("*") if each.is_symlink()}

    assert links_after("all") == inside.keys() | outside.keys()
    assert links_after("safe", outside_links=False) == inside.keys()


def paths_of(*parts):
    return st.lists(st.sampled_from(parts), min_size=1, max_size=3).map("/".join)


@given(st.lists(st.tuples(paths_of("a", "b"), paths_of("a", "b", "..", ".")), max_size=6))
def test_no_series_of_such_downloads_makes_a_link_to_the_outside(tmp_path_factory, links):
    top = tmp_path_factory.mktemp("links").resolve()
    for name, target in links:
        with suppress(GuestError), Unpacker(top, outside_links=False) as unpacker:
            unpacker.feed(layer(f"{name} -> {target}"))
            unpacker.finish()
    for each in top.rglob("*"):
        assert not each.exists() or Path(os.path.realpath(each)).is_relative_to(top)
