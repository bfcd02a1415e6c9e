import os

import pytest

from space.guest.process import background, spool
from space.guest.process.background import DROPPED, BackgroundLog, BackgroundLogs
from space.guest.process.spool import Spools


@pytest.fixture
def spools(tmp_path):
    return Spools(tmp_path)


@pytest.fixture
def new_log(spools, tmp_path):
    return lambda name: BackgroundLog(BackgroundLogs(spools, tmp_path), name, os.getuid())


def test_a_full_log_says_so_once_and_goes_on_when_it_is_emptied(new_log, spools, tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MAX_COMMAND_BYTES", 250)
    log, path = new_log("a"), tmp_path / "a.log"
    for letter in b"abcd":
        log.append(bytes([letter]) * 100)
    assert path.read_bytes() == b"a" * 100 + b"b" * 100 + DROPPED
    path.write_bytes(b"")
    log.append(b"more")
    assert (path.read_bytes(), spools.used_bytes) == (b"more", 4)


def test_a_failed_write_is_noted_before_the_next(new_log, tmp_path):
    (path := tmp_path / "a.log").mkdir()
    (log := new_log("a")).append(b"lost")
    path.rmdir()
    log.append(b"one")
    log.append(b"two")
    assert path.read_bytes() == DROPPED + b"onetwo"


@pytest.mark.parametrize("limit", [(spool, "MAX_SANDBOX_BYTES", 350), (background, "MAX_ENDED", 2)])
def test_the_oldest_log_that_has_no_writer_makes_room(new_log, spools, tmp_path, monkeypatch, limit):
    monkeypatch.setattr(*limit)
    new_log("live").append(bytes(100))
    for name in "abc":
        (log := new_log(name)).append(bytes(100))
        log.close()
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["b", "c", "live"]
    assert spools.used_bytes == 300


def test_an_earlier_agents_logs_are_kept_until_their_room_is_needed(new_log, spools, tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MAX_SANDBOX_BYTES", 350)
    for time_s, name in enumerate(["start", "older", "newer"]):
        (path := tmp_path / f"{name}.log").write_bytes(bytes(100))
        os.utime(path, (time_s, time_s))
    BackgroundLogs(spools, tmp_path).adopt_leftovers()
    assert spools.used_bytes == 300
    new_log("start").append(bytes(100))
    assert {path.stem: path.stat().st_size for path in tmp_path.iterdir()} == {"start": 200, "newer": 100}
    assert spools.used_bytes == 300
