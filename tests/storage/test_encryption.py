"""What the object store shows and accepts, and the move from plaintext or an earlier key."""

import hashlib
import itertools
import random
import secrets
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from space.control.keyring import Keyring
from space.model.errors import KeyMissing
from space.model.ids import uuid7
from space.settings import Settings
from space.storage import garbage
from space.storage.download import download_latest
from space.storage.objects import Damaged, Missing, Unreachable
from space.storage.repository import Repository, published_keys, template_key

DATA = random.Random(1).randbytes(60_000)
DIGEST = f"sha256:{'1' * 64}"
KEYRING, US = Keyring().with_new_key(), uuid7()
OURS, THEIRS, ROTATED = (
    KEYRING.object_keys(US),
    KEYRING.object_keys(uuid7()),
    KEYRING.with_new_key().object_keys(US),
)


def opened(tmp_path):
    settings = Settings(object_store=tempfile.mkdtemp(dir=tmp_path), disk_reserve_mib=0)
    return Repository(settings, garbage.RunId("tests"))


@pytest.fixture(params=["directory", "s3"])
def store(request, tmp_path):
    if request.param == "directory":
        return opened(tmp_path)
    settings = request.getfixturevalue("s3").settings(f"s3://ours/{secrets.token_hex(8)}")
    return Repository(Settings(**settings), garbage.RunId("tests"))


@pytest.fixture
def holding(tmp_path):
    def contents(data=DATA):
        (path := tmp_path / secrets.token_hex(4)).write_bytes(data)
        return {"telling-name": path}

    return contents


def read(find, found=None):
    with tempfile.TemporaryDirectory() as target:
        download_latest(found or find(), find, Path(target))
        return Path(target, "telling-name").read_bytes()


def keys_in(objects, folder=""):
    return {listed.key for listed in objects.listing(folder)}


def test_the_store_shows_no_content_name_or_sum_and_organizations_share_no_chunk(store, holding):
    digest = store.store_snapshot("a", holding(), OURS).digest
    ours = keys_in(store.encrypted, "chunks")
    store.store_volume("b", holding(), OURS)
    for keys in (OURS, published_keys(DIGEST)):
        store.claim_template(DIGEST, keys, "us")
        store.upload(template_key(DIGEST, keys), holding(), keys)
    store.store_snapshot("c", holding(), THEIRS)
    assert len(keys_in(store.encrypted, "chunks")) == 3 * len(ours)
    assert not keys_in(store.plaintext)
    seen = b"".join(key.encode() + store.encrypted.get(key, 2**20) for key in keys_in(store.encrypted))
    sums = store.find_snapshot("a", digest, OURS).manifest.chunks
    assert hashlib.sha256(DATA).hexdigest() in sums
    for hidden in (DATA[999:1031], b"telling-name", b"1" * 32, *(each[:32].encode() for each in sums)):
        assert hidden not in seen


def test_nothing_passes_for_a_volume_but_its_own_encrypted_save(store, holding):
    store.store_volume("ours", holding(), OURS)
    [key] = keys_in(store.encrypted, "volumes")
    good = store.encrypted.get(key, 2**20)
    store.store_volume("second", holding(b"other"), OURS)
    store.upload("volumes/ours", holding(b"other"), None)
    store.upload(key, holding(b"other"), THEIRS)
    [second] = keys_in(store.encrypted, "volumes/second")
    for wrong in (
        store.encrypted.get(key, 2**20),
        store.encrypted.get(second, 2**20),
        store.plaintext.get("volumes/ours", 2**20),
        good.replace(b"\n", b"\n0 ", 1),
        good[:-1],
        b"",
    ):
        store.encrypted.put(key, wrong)
        with pytest.raises(Damaged, match="is damaged"):
            store.find_volume("ours", OURS)
    store.encrypted.delete(key)
    with pytest.raises(Missing):
        store.find_volume("ours", OURS)
    with pytest.raises(Missing):
        store.reencrypt_volume("ours", ROTATED, may_be_plaintext=False)
    store.encrypted.put(key, good)
    assert read(lambda: store.find_volume("ours", OURS)) == DATA


def test_an_earlier_save_of_a_volume_does_not_pass_for_the_last(store, holding):
    first = store.store_volume("a", holding(), OURS)
    [key] = keys_in(store.encrypted, "volumes")
    earlier = store.encrypted.get(key, 2**20)
    last = store.store_volume("a", holding(b"later"), OURS)
    store.reencrypt_volume("a", ROTATED, may_be_plaintext=False)
    for known in (first, last):
        assert read(lambda: store.find_volume("a", ROTATED, known)) == b"later"  # noqa: B023
    store.delete_volume("a")
    store.encrypted.put(key, earlier)
    with pytest.raises(Damaged, match=f"has lost the later save {last}"):
        store.find_volume("a", ROTATED, last)
    assert read(lambda: store.find_volume("a", ROTATED, first)) == DATA  # As with a backup's database.


def test_other_plaintext_does_not_pass_for_a_snapshot(store, holding):
    digest = store.store_snapshot("a", holding(), OURS).digest
    store.encrypted.delete("snapshots/a")
    store.upload("snapshots/a", holding(b"other"), None)
    for attempt in (store.find_snapshot, store.reencrypt_snapshot):
        with pytest.raises(Damaged, match="does not match its digest"):
            attempt("a", digest, OURS)


def test_a_lost_key_is_named_and_its_objects_are_kept(store, holding):
    digest = store.store_snapshot("a", holding(), OURS).digest
    with pytest.raises(
        KeyMissing, match=f"snapshots/a is encrypted under key {KEYRING.current}, which is not"
    ):
        store.reencrypt_snapshot("a", digest, Keyring().with_new_key().object_keys(US))
    assert store.collect() == 0
    assert read(lambda: store.find_snapshot("a", digest, OURS)) == DATA


class Interrupting:
    """The same store, which calls `other` just before the nth call to either of its parts."""

    def __init__(self, store, nth, other):
        self.was_interrupted, calls, lock = False, itertools.count(1), threading.Lock()
        self.store = object.__new__(Repository)

        class Part:
            def __init__(part, objects):  # noqa: N805
                part.objects = objects

            def __getattr__(part, name):  # noqa: N805
                with lock:
                    if next(calls) == nth:
                        self.was_interrupted = True
                        other()
                return getattr(part.objects, name)

        vars(self.store).update(vars(store), plaintext=Part(store.plaintext), encrypted=Part(store.encrypted))


def fail():
    raise Unreachable("away")


@pytest.mark.parametrize("before", [None, OURS], ids=["plaintext", "earlier key"])
@pytest.mark.parametrize("kind", ["snapshot", "volume", "template"])
def test_reencryption_can_fail_at_any_step_and_then_leaves_only_the_new_key(tmp_path, holding, kind, before):
    def attempt(nth):
        store = opened(tmp_path)
        if kind == "volume" and before:
            store.store_volume("a", holding(), before)
        else:
            key = template_key(DIGEST, before) if kind == "template" else f"{kind}s/a"
            digest = store.upload(key, holding(), before).digest
        reencrypt, find = {
            "snapshot": (
                lambda store: store.reencrypt_snapshot("a", digest, ROTATED),
                lambda keys: store.find_snapshot("a", digest, keys),
            ),
            "volume": (
                lambda store: store.reencrypt_volume("a", ROTATED, may_be_plaintext=not before),
                lambda keys: store.find_volume("a", keys),
            ),
            "template": (
                lambda store: store.reencrypt_template(DIGEST, [ROTATED], "us"),
                lambda keys: store.find_template(DIGEST, keys),
            ),
        }[kind]
        failing = Interrupting(store, nth, fail)
        with suppress(Unreachable):
            reencrypt(failing.store)
        store.collect()
        reencrypt(store)
        store.collect()
        only_new = Keyring().object_keys(US)
        only_new.by_id[ROTATED.current] = ROTATED.by_id[ROTATED.current]
        assert read(lambda: find(only_new)) == DATA
        assert not keys_in(store.plaintext)
        assert len(keys_in(store.encrypted, "chunks")) == len(keys_in(store.encrypted, f"{kind}s")) == 1
        return failing.was_interrupted

    assert 8 < next(nth for nth in itertools.count(1) if not attempt(nth)) < 40


@pytest.mark.parametrize("before", [None, OURS], ids=["plaintext", "earlier key"])
def test_a_save_at_any_step_of_a_volumes_reencryption_is_kept(tmp_path, holding, before):
    def attempt(nth):
        store = opened(tmp_path)
        store.store_volume("a", holding(), before) if before else store.upload("volumes/a", holding(), None)
        # With the earlier key, as a save that began before the rotation has.
        racing = Interrupting(store, nth, lambda: store.store_volume("a", holding(b"later"), OURS))
        racing.store.reencrypt_volume("a", ROTATED, may_be_plaintext=not before)
        store.collect()
        assert read(lambda: store.find_volume("a", ROTATED)) == (b"later" if racing.was_interrupted else DATA)
        assert len(keys_in(store.encrypted, "volumes")) == 1
        return racing.was_interrupted

    assert next(nth for nth in itertools.count(1) if not attempt(nth)) > 8


def test_a_download_outlasts_the_reencryption_of_what_it_reads(store, holding):
    digest = store.upload("snapshots/a", holding(), None).digest
    found = store.find_snapshot("a", digest, OURS)
    store.reencrypt_snapshot("a", digest, OURS)
    assert store.collect() == 1
    assert read(lambda: store.find_snapshot("a", digest, OURS), found) == DATA


def test_a_template_stays_for_as_long_as_another_installation_claims_it(store, holding):
    store.upload(template_key(DIGEST, None), holding(), None)
    for claimant in ("us", "them"):
        store.claim_template(DIGEST, None, claimant)
    assert store.reencrypt_template(DIGEST, [OURS], "us") == [f"claims/{'1' * 64}-them"]
    assert read(lambda: store.find_template(DIGEST, None)) == DATA
    assert store.reencrypt_template(DIGEST, [THEIRS], "them") == []
    with pytest.raises(Missing, match="has no template"):
        store.find_template(DIGEST, None)
    store.upload(template_key(DIGEST, published_keys(DIGEST)), holding(), published_keys(DIGEST))
    assert read(lambda: store.find_template(DIGEST, None)) == DATA
    store.delete_template(DIGEST, "us")
    store.collect()
    assert read(lambda: store.find_template(DIGEST, THEIRS)) == DATA
    store.delete_template(DIGEST, "them")
    store.collect()
    assert keys_in(store.plaintext) == keys_in(store.encrypted) == set()
