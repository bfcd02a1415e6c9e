import json
import re
import subprocess

import pytest

from space.builds import stock
from space.model.limits import MAX_ARGUMENT_BYTES
from tools import ROOT, conda, locks
from tools.stock import STOCK


def test_every_python_package_has_a_sum():
    assert {locks.RUNTIME, locks.DEVELOPMENT, STOCK / "python.txt"} <= set(locks.every())
    for lock in locks.every():
        for line in lock.read_text().replace("\\\n", "").splitlines():
            assert re.fullmatch(r"[\w.-]+==\S+( ;[^-]+)?( +--hash=sha256:[0-9a-f]{64})+", line), lock


@pytest.mark.parametrize("name", sorted(stock.DESCRIPTIONS))
def test_a_stock_template_installs_only_pinned_python_packages(name):
    text = stock.request_for(name).source.text
    assert len(text.encode()) < MAX_ARGUMENT_BYTES
    installs = re.findall(r"(?m)^[^#\n]*pip install.*", text)
    assert all("--require-hashes" in line for line in installs)
    wanted = STOCK / f"{name}.in"
    assert bool(installs) == wanted.exists()
    if installs:
        names = set(re.findall(r"(?m)^[\w-]+", wanted.read_text()))
        assert names <= locks.versions(wanted.with_suffix(".txt")).keys(), "run `bin/lock`"


def test_every_image_has_a_digest():
    text = "".join(
        (ROOT / "deploy" / name).read_text() for name in ("Containerfile", "helm/space/values.yaml")
    )
    images = re.findall(r"(?m)^(?:ARG BASE=| +image: )(\S+)", text)
    assert len(images) == 3
    assert all(re.search("@sha256:[0-9a-f]{64}$", image) for image in images)


def test_the_conda_lock_is_for_what_is_wanted():
    locked = json.loads(conda.LOCK.read_text())["programs"]
    assert {name: entry["wanted"] for name, entry in locked.items()} == conda.WANTED, "run `bin/lock`"


def test_a_conda_package_with_another_sum_is_refused(tmp_path):
    try:
        pins = conda.pins_of("mdbook")
        conda.install(pins, tmp_path / "right")
    except conda.Unavailable as error:
        pytest.skip(str(error))
    with pytest.raises((subprocess.CalledProcessError, ValueError)):
        conda.install(pins | {max(pins): "0" * 64}, tmp_path / "wrong")
    assert [path.parts[-3] for path in tmp_path.glob("*/bin/mdbook")] == ["right"]
