"""Busy sandboxes, over both APIs, while services are killed, the disk fills and the power goes."""

import os
import re
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pytest

from tests.harness import s3
from tests.harness.disks import mounted
from tests.harness.lab import RESOLVER, running_lab
from tests.harness.power import cut_power
from tests.harness.server import installed
from tests.harness.soak import outages, resources
from tests.harness.soak.calls import SHAPE, Calls
from tests.harness.soak.users import Listener, User
from tests.harness.waiting import eventually

LIFECYCLE = {"create", "pause", "suspend", "wake", "fork", "checkpoint", "rollback", "delete"}
# Pools keep what was in use at once: to the store, 12 for each transfer; to PostgreSQL, 16.
SLACK = {"connections to the object store": 36, "other descriptors": 20, "memory, MiB": 60, "disk, MiB": 1}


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
        lab = stack.enter_context(running_lab(tmp_path / "lab"))
        disk = stack.enter_context(mounted(tmp_path / "host", "24G"))
        stack.enter_context(lab.host.entered())
        (store := outages.Store(tmp_path / "s3/data")).start()
        stack.callback(store.kill)
        settings = store.service.settings(f"s3://{outages.BUCKET}") | {
            "egress_resolvers": RESOLVER,
            "egress_ca_file": lab.authority,
            "disk_reserve_mib": outages.RESERVE_MIB,
            "queue_timeout_s": 2,  # So that calls on a full disk both wait and fail.
            "snapshot_cache_mib": 256,  # So that many wakes need the object store.
            # They touch a sixth of what they are promised.
            "memory_capacity_mib": 1024 * 1024,
        }
        server = stack.enter_context(installed(disk.path / "data", runtimes="gvisor", **settings))
        server.up()
        yield server, store, disk, lab
        (tmp_path / "logs").write_text(server.logs())


def operations(calls):
    return sum(count for name, count in list(calls.counts.items()) if name.partition(",")[0] in LIFECYCLE)


@contextmanager
def pooled(calls):
    """Of two, so that some creates find it empty."""
    which = {"template": SHAPE["template"], **SHAPE["resources"]}
    calls.ok("PUT", "/v1/pools", json=which | {"size": 2})
    yield
    hits = sum(pool["hits"] for pool in calls.ok("GET", "/v1/pools").json()["data"])
    assert hits, "no create was from the pool"
    calls.ok("DELETE", "/v1/pools", params=which)


def keep_busy(server, users, is_enough, *meanwhile):
    """Until `is_enough(seconds)`, and then the users leave. Returns the fewest sandboxes that were live."""
    over = threading.Event()

    def work(user):
        while not over.is_set():
            user.step()

    def watch():
        began, live = time.monotonic(), []
        while not over.wait(0.5):
            copies = resources.live_copies(server)
            assert set(copies.values()) == {1}, f"in two places: {copies.most_common(1)}"
            live.append(len(copies))
            if is_enough(time.monotonic() - began):
                over.set()
        return min(live, default=0)

    # Threads start in their parent's network namespace, so these are in the lab too.
    with ThreadPoolExecutor(len(users) + 1 + len(meanwhile)) as pool:
        list(pool.map(lambda user: user.fill(), users))
        running = [watching := pool.submit(watch), *(pool.submit(work, user) for user in users)]
        running += [pool.submit(each, over) for each in meanwhile]
        try:
            for each in wait(running, return_when=FIRST_EXCEPTION).done:
                each.result()
        finally:
            over.set()
        list(pool.map(lambda user: user.leave(), users))
    return watching.result()


def assert_all_is_over(server, calls):
    assert calls.ok("GET", "/v1/sandboxes").json()["data"] == []
    eventually(lambda: not server.sql("SELECT FROM operations WHERE completed_at IS NULL"), "every end")
    recorded = {row["id"]: row["state"] for row in server.sql("SELECT id, state FROM operations")}
    assert calls.acknowledged.items() <= recorded.items()
    server.assert_no_snapshots()
    eventually(lambda: not server.cgroup.children(), "the pool to go")
    calls.ok("POST", "/v1/garbage:collect")
    server.assert_no_leaks()


@pytest.mark.soak
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    "plan",
    [
        pytest.param(Plan(3, 3, 80, 50, 1, 12), id="slice"),
        pytest.param(Plan(10, 10, 1100, 2000, 0, 40), id="whole"),
    ],
)
def test_nothing_is_lost(site, plan, capsys):
    server, store, disk, lab = site
    seed = plan.seed or int(os.environ.get("SOAK_SEED") or time.time())
    calls = Calls(server)

    def say(*lines):
        with capsys.disabled():
            print("", *lines, sep="\n")

    def assert_nothing_has_grown(when):
        assert_all_is_over(server, calls)
        assert resources.counted(server, store) == counted
        grown = {name: now - measured[name] for name, now in resources.measured(server, store).items()}
        say(f"grown {when}: {grown}")
        assert not {name: amount for name, amount in grown.items() if amount > SLACK[name]}

    def has_had_enough(seconds):
        has_had_all = all(calls.counts[f"outages: {kind}"] for kind in outages.KINDS)
        return seconds > plan.seconds and operations(calls) >= plan.operations and has_had_all

    def cause_outages(over):
        outages.cause(server, store, disk.path, seed, plan.longest_calm_s, over, calls.count)

    # So that what is made once, such as the base snapshots, is there at the start.
    (first := User(calls, seed, 0)).fill()
    calls.operate("suspend", *first.sandboxes)
    assert store.count("snapshots") == 1
    first.leave()
    for api in (calls, first.e2b):  # Their disks differ in size, so each has a base of its own.
        api.operate("delete", api.create(["allowed.test"]))
    assert_all_is_over(server, calls)
    counted, measured = resources.counted(server, store), resources.measured(server, store)

    # First with no kill, since a kill would wipe out whatever a service has leaked.
    calm = [User(calls, seed - number, 1) for number in (1, 2, 3)]
    with pooled(calls):
        # Enough that a descriptor leaked by each create would show.
        User(calls, seed, 0).tour(SLACK["other descriptors"])
        keep_busy(server, calm, lambda seconds: seconds > plan.seconds / 10)
    assert not calls.counts["operations refused"], "with no outage to excuse it"
    assert_nothing_has_grown(f"in {operations(calls)} calm operations")
    calls.counts.clear()

    users = [User(calls, seed + number, plan.sandboxes_each) for number in range(plan.users)]
    users += [Listener(calls, server.client, seed + number) for number in range(2)]
    try:
        with pooled(calls):
            least_live = keep_busy(server, users, has_had_enough, cause_outages)
    finally:
        say(f"seed {seed}: {operations(calls)} operations")
        say(*(f"{count:7} {name}" for name, count in sorted(calls.counts.items())))
    say(f"{least_live} sandboxes or more were live")
    assert least_live >= plan.users * plan.sandboxes_each
    assert lab.hosts_requested() <= {"allowed.test"}
    assert_nothing_has_grown("in all")
    # asyncpg logs tracebacks of its own while the database is away.
    assert not re.search('File ".*/space/', server.logs())

    survivor = User(calls, seed, plan.sandboxes_each)
    for _ in range(plan.sandboxes_each):
        survivor.step()
    survivor.fill()
    survivor.sync()
    server.may_log_tracebacks = True
    cut_power(server, disk)
    server.up()
    calls.http = server.http_with(server.api_key)
    survivor.recover()
    survivor.leave()
