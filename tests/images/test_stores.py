import io
import tarfile
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext
from unittest.mock import Mock

import pytest

from space.images.cache import ArtifactCache
from space.images.templates import TemplateStore
from space.linux import files
from space.model.errors import HostError
from space.model.template import Manifest


def add_template(templates, path, *members):
    with tarfile.open(path, "w") as tar:
        for name, link in members:
            member = tarfile.TarInfo(name)
            if link:
                member.type, member.linkname = tarfile.SYMTYPE, link
            tar.addfile(member, io.BytesIO())
    return templates.add(Manifest(1, "x86_64", files.digest_file(path), 1), path)


def unpack(templates, digest, target):
    templates.unpack(digest, templates.manifest(digest).rootfs, target)


def test_the_cache_builds_once_for_each_content_and_keeps_no_half_build(tmp_path):
    cache, built = ArtifactCache(tmp_path, lambda step: nullcontext()), []

    def build(target):
        target.write_text("half")
        built.append(target)
        if len(built) == 1:
            raise KeyboardInterrupt
        target.write_text("whole")

    with pytest.raises(KeyboardInterrupt):
        cache.get("thing", [1], "", build)
    assert [cache.get("thing", inputs, "", build).read_text() for inputs in ([1], [1], [2])] == ["whole"] * 3
    assert len(built) == 3


def test_an_altered_template_is_refused(tmp_path):
    templates = TemplateStore(tmp_path / "templates")
    digest = add_template(templates, tmp_path / "a.tar", ("a", None))
    next(tmp_path.glob("templates/*/rootfs.tar")).write_bytes(b"other")
    with pytest.raises(HostError, match="does not match its digest"):
        unpack(templates, digest, tmp_path / "root")


def test_two_threads_may_add_the_same_template(tmp_path, monkeypatch):
    (tar := tmp_path / "a.tar").write_bytes(b"files")
    templates, manifest = (
        TemplateStore(tmp_path / "templates"),
        Manifest(1, "x86_64", files.digest_file(tar), 1),
    )
    link, second = files.link_or_copy, []

    def link_and_add(source, target):
        monkeypatch.setattr(files, "link_or_copy", link)
        link(source, target)
        second.append(threads.submit(templates.add, manifest, tar))
        wait(second, timeout=0.2)

    monkeypatch.setattr(files, "link_or_copy", link_and_add)
    with ThreadPoolExecutor(1) as threads:
        digest = templates.add(manifest, tar)
    assert second[0].result() == digest
    assert templates.checked_tar(digest, manifest.rootfs).read_bytes() == b"files"


def test_what_a_crash_left_of_a_template_is_removed(tmp_path, monkeypatch):
    templates = TemplateStore(tmp_path / "templates")
    kept, removed = (add_template(templates, tmp_path / f"{name}.tar", (name, None)) for name in "ab")
    with monkeypatch.context() as crashed:
        crashed.setattr(files, "remove", lambda path: None)
        templates.remove(removed)
        crashed.setattr(files, "sync", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            add_template(templates, tmp_path / "c.tar", ("c", None))
    assert len(list(tmp_path.glob("templates/*/rootfs.tar"))) == 3
    templates.remove_unfinished()
    assert list(tmp_path.glob("templates/*")) == [templates.directory(kept)]


def test_a_template_cannot_write_outside_its_root(tmp_path, shared_server):  # Its set-up installs bubblewrap.
    templates = TemplateStore(tmp_path / "templates")
    unpack(templates, add_template(templates, tmp_path / "a.tar", ("a", None)), tmp_path / "fine")
    assert (tmp_path / "fine/a").exists()
    digest = add_template(templates, tmp_path / "b.tar", ("out", str(tmp_path)), ("out/escaped", None))
    with pytest.raises(HostError, match="tar failed"):
        unpack(templates, digest, tmp_path / "root")
    assert not (tmp_path / "escaped").exists()


def test_a_template_keeps_its_released_digest_unless_it_has_triggers(tmp_path):
    (tmp_path / "templates").mkdir()
    (rootfs := tmp_path / "rootfs.tar").touch()
    templates, plain = TemplateStore(tmp_path / "templates"), ("x86_64", f"sha256:{'0' * 64}", 64)
    released = "sha256:ed0a9de9b9f192d9e072fcc6d3f1092ce5bea060d6f83256300c9424e6499459"
    assert templates.add(Manifest(1, *plain), rootfs) == released
    triggering = Manifest(1, *plain, onbuild=["RUN true"])
    assert templates.manifest(templates.add(triggering, rootfs)) == triggering
