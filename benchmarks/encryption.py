"""The processor time that encryption adds to storing and fetching a snapshot, in a directory store."""

import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from space.control.keyring import Keyring
from space.model.ids import uuid7
from space.settings import Settings
from space.storage import garbage
from space.storage.download import download, read_manifest
from space.storage.repository import Repository

ROUNDS = 7
MAX_RATIO = 1.15


def seconds(contents, keys):
    with tempfile.TemporaryDirectory() as scratch:
        store = Repository(Settings(object_store=scratch, disk_reserve_mib=0), garbage.RunId("benchmark"))
        (target := Path(scratch, "fetched")).mkdir()
        part = store.encrypted if keys else store.plaintext
        for name, step in {
            "first save": lambda: store.upload("snapshots/first", contents, keys),
            "unchanged save": lambda: store.upload("snapshots/second", contents, keys),
            "fetch": lambda: download(read_manifest(part, "snapshots/first", keys), target),
        }.items():
            began = time.process_time()
            step()
            yield name, time.process_time() - began


def main(snapshot):
    contents = {path.name: path for path in snapshot.glob("[!.]*")}
    keys, ratios = Keyring().with_new_key().object_keys(uuid7()), defaultdict(list)
    for number in range(ROUNDS):
        taken = {
            each: dict(seconds(contents, each)) for each in ((None, keys) if number % 2 else (keys, None))
        }
        for name, plain_s in taken[None].items():
            ratios[name].append(taken[keys][name] / plain_s)
    for name, each in ratios.items():
        print(f"{name}: {statistics.median(each):.2f} times plaintext's ({min(each):.2f} to {max(each):.2f})")
    return int(any(statistics.median(each) > MAX_RATIO for each in ratios.values()))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else "Give a directory of DATA/store/snapshots.")
