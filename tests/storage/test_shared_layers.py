"""Templates that have a layer in common, on their way through the object store between two workers."""

import asyncio
import random

import pytest

from space import installation
from space.control.keyring import Keyring
from space.images.templates import TemplateStore
from space.linux import files, hardware
from space.model.ids import uuid7
from space.model.limits import MIB
from space.model.template import Manifest
from space.rpc.worker import calls
from space.settings import Settings
from space.storage import garbage
from space.storage.download import StoredDirectory
from space.storage.objects import Damaged
from space.storage.repository import Repository, published_keys, template_key
from space.worker.storage import template_copies
from space.worker.storage.local_store import LocalStore
from space.worker.storage.object_storage import ObjectStorage

KEYS = Keyring().with_new_key().object_keys(uuid7())
BASE, ONE, TWO = (random.Random(seed).randbytes(size) for seed, size in enumerate((2 * MIB, 50_000, 60_000)))
SLACK_BYTES = 10_000


class Worker:
    def __init__(self, directory, name):
        self.settings = Settings(
            data_dir=directory / name,
            object_store=str(directory / "objects"),
            disk_reserve_mib=0,
            trusted_template_buckets=["s3://theirs"],
        )
        paths = self.settings.installation
        store = LocalStore(paths)
        for made in (store.scratch_dir, paths.runtime_dir, paths.authority_file.parent):
            made.mkdir(parents=True, exist_ok=True)
        paths.authority_file.write_text("one installation")
        self.templates = TemplateStore(paths.templates_dir)
        self.storage = ObjectStorage(self.settings, store, self.templates, None, ())

    def add(self, *contents):
        tars = [self.settings.data_dir / str(index) for index in range(len(contents))]
        for tar, content in zip(tars, contents, strict=True):
            tar.unlink(missing_ok=True)
            tar.write_bytes(content)
        lowest, *upper = map(files.digest_file, tars)
        return self.templates.add(Manifest(2, hardware.architecture(), lowest, 1, layers=upper), *tars)

    def store(self, *contents):
        digest = self.add(*contents)
        asyncio.run(self.storage.store_template(calls.StoreTemplate(digest, KEYS)))
        return digest

    def fetch(self, *digests):
        async def fetch_all():
            await asyncio.gather(*(self.storage.fetch_template(digest, KEYS) for digest in digests))

        asyncio.run(fetch_all())
        return [[tar.read_bytes() for tar in self.templates.tars(digest)] for digest in digests]


@pytest.fixture
def workers(tmp_path, monkeypatch):
    monkeypatch.setattr(installation, "RUNTIME_ROOT", tmp_path / "run")
    return Worker(tmp_path, "near"), Worker(tmp_path, "far")


@pytest.fixture
def downloaded(monkeypatch):
    sizes, read = [], StoredDirectory.read
    monkeypatch.setattr(
        StoredDirectory, "read", lambda self, chunk: sizes.append(chunk.size) or read(self, chunk)
    )
    return sizes


def stored_bytes(tmp_path):
    return sum(path.stat().st_size for path in tmp_path.glob("objects/v2/chunks/*"))


def test_a_layer_is_stored_once_and_stays_until_its_last_template_goes(workers, tmp_path):
    near, far = workers
    one = near.store(BASE, ONE)
    before = stored_bytes(tmp_path)
    two = near.store(BASE, TWO)
    assert len(TWO) < stored_bytes(tmp_path) - before < len(TWO) + SLACK_BYTES

    async def delete(digest):
        await near.storage.delete_template(digest)
        await near.storage.collect_garbage()

    asyncio.run(delete(one))
    assert stored_bytes(tmp_path) < len(BASE) + len(TWO) + SLACK_BYTES
    assert far.fetch(two) == [[BASE, TWO]]
    asyncio.run(delete(two))
    assert stored_bytes(tmp_path) == 0


def test_a_worker_downloads_each_layer_once(workers, downloaded):
    near, far = workers
    one, two, both = near.store(BASE, ONE), near.store(BASE, TWO), near.store(BASE, ONE, TWO)
    assert far.fetch(one, two) == [[BASE, ONE], [BASE, TWO]]
    assert far.fetch(both) == [[BASE, ONE, TWO]]
    assert 0 < sum(downloaded) - len(BASE + ONE + TWO) < SLACK_BYTES
    assert far.templates.tars(one)[0].samefile(far.templates.tars(both)[0])


def test_a_layer_that_goes_during_a_fetch_is_downloaded_too(workers, monkeypatch):
    near, far = workers
    two, leaving, add_from = near.store(BASE, TWO), [far.add(BASE, ONE)], far.templates.add_from

    def remove_and_add(*arguments):
        while leaving:
            far.templates.remove(leaving.pop())
        add_from(*arguments)

    monkeypatch.setattr(far.templates, "add_from", remove_and_add)
    assert far.fetch(two) == [[BASE, TWO]]
    assert not leaving


def register(worker, monkeypatch, contents):
    """Registers these files from another installation's bucket, under the digest of their manifest."""
    digest = files.digest_file(contents["manifest.json"])
    bucket = Repository(worker.settings, garbage.RunId("theirs"))
    bucket.upload(template_key(digest, keys := published_keys(digest)), contents, keys)
    monkeypatch.setattr("space.worker.storage.object_storage.Repository", lambda *_: bucket)
    return asyncio.run(worker.storage.import_template(calls.ImportTemplate(digest, "s3://theirs", KEYS)))


@pytest.mark.parametrize("has_a_file", [False, True])
@pytest.mark.parametrize("is_same_template", [False, True])
def test_registering_gives_no_layer_or_template_by_naming_it(
    workers, tmp_path, monkeypatch, has_a_file, is_same_template
):
    near, _ = workers
    secret = near.add(BASE)
    document = (near.templates.directory(secret) / "manifest.json").read_bytes()
    (path := tmp_path / "manifest.json").write_bytes(document + b" " * (not is_same_template))
    with pytest.raises(
        Damaged, match="does not hold what its name says" if has_a_file else "lacks rootfs.tar"
    ):
        register(near, monkeypatch, dict.fromkeys(["manifest.json", *["rootfs.tar"] * has_a_file], path))
    assert list(near.templates.stacks()) == [secret]
    assert template_copies.owners(near.templates.directory(secret)) == []


@pytest.mark.parametrize("is_here", [False, True])
def test_a_whole_template_is_registered_whether_or_not_it_is_here(workers, monkeypatch, is_here):
    near, far = workers
    digest = far.add(BASE, ONE)
    if is_here:
        near.add(BASE, ONE)
    contents = {path.name: path for path in far.templates.directory(digest).iterdir()}
    assert register(near, monkeypatch, contents) == far.templates.manifest(digest)
    # One that was here may have other owners, of whom nothing is known.
    assert template_copies.is_only_copy(near.templates.directory(digest)) == is_here
