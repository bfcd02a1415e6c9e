"""Busy sandboxes, over both APIs, while the services are killed and the disk fills."""

import os
import re
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from tests.harness import s3
from tests.harness.disks import mounted
from tests.harness.lab import RESOLVER, laboratory
from tests.harness.server import installed
from tests.harness.soak import holdings, outages
from tests.harness.soak.calls import Calls
from tests.harness.soak.users import Listener, User
from tests.harness.waiting import eventually

LIFECYCLE = {"create", "pause", "suspend", "wake", "fork", "checkpoint", "rollback", "delete"}
SLACK = {"descriptors": 30, "memory, MiB": 60, "disk, MiB": 1}


@dataclass(frozen=True)
class Plan:
    users: int
    sandboxes_each: int
    seconds: int
    operations: int
    seed: int
    longest_calm_s: int


@pytest.fixture
def site(tmp_path, data_dirs):
    """In the lab, on a disk of its own, with an object store of its own."""
    s3.program()  # Before the lab, which has no route to the packages.
    with ExitStack() as stack:
        (tmp_path / "lab").mkdir()
        lab = stack.enter_context(laboratory(tmp_path / "lab"))
        disk = stack.enter_context(mounted(tmp_path / "host", "24G")).path
        stack.enter_context(lab.host.entered())
        (store := outages.Store(tmp_path / "s3/data")).start()
        stack.callback(store.kill)
        settings = store.service.settings(f"s3://{outages.BUCKET}") | {
            "egress_resolvers": RESOLVER,
            "egress_ca_file": lab.authority,
            "disk_reserve_mib": outages.RESERVE_MIB,
            # They touch a sixth of what they are promised.
            "memory_capacity_mib": 1024 * 1024,
        }
        server = stack.enter_context(installed(disk / "data", runtimes="gvisor", **settings))
        server.up()
        yield server, store, disk, lab
        (tmp_path / "logs").write_text(server.logs())


@pytest.mark.soak
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    "plan",
    [
        pytest.param(Plan(3, 3, 90, 50, 1, 12), id="slice"),
        pytest.param(Plan(10, 10, 1200, 2000, 0, 40), id="whole"),
    ],
)
def test_nothing_is_lost(site, plan, capsys):
    server, store, disk, lab = site
    seed = plan.seed or int(os.environ.get("SOAK_SEED") or time.time())
    calls, over = Calls(server), threading.Event()
    # So that what is made once, such as the base snapshot, is there at the start.
    (first := User(calls, seed, 0)).fill()
    calls.operate("suspend", *first.sandboxes)
    first.leave()
    server.assert_keeps_no_snapshot()
    counted, measured = holdings.counted(server), holdings.measured(server)

    users = [User(calls, seed + number, plan.sandboxes_each) for number in range(plan.users)]
    users += [Listener(calls, server.client, seed + number) for number in range(2)]
    least_live = [10**6]

    def operations():
        return sum(count for name, count in list(calls.counts.items()) if name.partition(",")[0] in LIFECYCLE)

    def work(user):
        while not over.is_set():
            user.step()

    def watch():
        began = time.monotonic()
        while not over.wait(0.5):
            copies = holdings.live_copies(server)
            assert set(copies.values()) == {1}, f"in two places: {copies.most_common(1)}"
            least_live[0] = min(least_live[0], len(copies))
            has_had_all = all(calls.counts[f"outages: {kind}"] for kind in outages.KINDS)
            if time.monotonic() - began > plan.seconds and operations() >= plan.operations and has_had_all:
                over.set()

    # Threads start in their parent's network namespace, so these are in the lab too.
    with ThreadPoolExecutor(len(users) + 2) as pool:
        list(pool.map(lambda user: user.fill(), users))
        running = [pool.submit(work, user) for user in users]
        running += [
            pool.submit(watch),
            pool.submit(outages.cause, server, store, disk, seed, plan.longest_calm_s, over, calls.count),
        ]
        try:
            for each in wait(running, return_when=FIRST_EXCEPTION).done:
                each.result()
        finally:
            over.set()
            with capsys.disabled():
                print(f"\nseed {seed}: {operations()} operations, {least_live[0]} sandboxes or more live")
                print(*(f"{count:7} {name}" for name, count in sorted(calls.counts.items())), sep="\n")
        list(pool.map(lambda user: user.leave(), users))

    assert lab.hosts_asked() <= {"allowed.test"}
    assert calls.ok("GET", "/v1/sandboxes").json()["data"] == []
    eventually(lambda: not server.sql("SELECT FROM operations WHERE completed_at IS NULL"), "every end")
    recorded = {row["id"]: row["state"] for row in server.sql("SELECT id, state FROM operations")}
    assert calls.acknowledged.items() <= recorded.items()
    server.assert_keeps_no_snapshot()
    server.assert_holds_only_what_is_wanted()
    assert holdings.counted(server) == counted
    grown = {name: amount - measured[name] for name, amount in holdings.measured(server).items()}
    with capsys.disabled():
        print("grown:", grown)
    assert not {name: amount for name, amount in grown.items() if amount > SLACK[name]}
    # asyncpg logs tracebacks of its own while the database is away.
    assert not re.search('File ".*/space/', server.logs())
