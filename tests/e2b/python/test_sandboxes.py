import os
import re
from datetime import UTC, datetime, timedelta

import e2b
import pytest
from e2b import SandboxQuery, SandboxState

from sdk import (
    IS_NEW,
    UNKNOWN_ID,
    Sandbox,
    eventually,
    everything,
    http,
    new_only,
    pages,
    sh,
    styled,
    unique,
)


def ids(infos):
    return [info.sandbox_id for info in infos]


def assert_deadline_moves(sandbox, seconds, change):
    before = datetime.now(UTC)
    change()
    counted_from = sandbox.get_info().end_at - timedelta(seconds=seconds)
    assert before - timedelta(seconds=1) <= counted_from <= datetime.now(UTC) + timedelta(seconds=1)


@pytest.fixture(scope="module")
def trio():
    """Oldest first. The second is paused."""
    group = unique("group")
    made = [Sandbox.create(metadata={"group": group, "a b&c=é": f"{n} %20+&=/é"}) for n in range(3)]
    made[1].pause()
    yield {"group": group}, ids(made)
    for sandbox in made:
        sandbox.kill()


def test_info_describes_a_new_sandbox(sandbox):
    info = sandbox.get_info()
    assert re.fullmatch("[0-9a-f]{32}", sandbox.sandbox_id)
    assert (info.sandbox_id, info.template_id, info.name) == (sandbox.sandbox_id, "base", "base")
    assert (info.state, info.metadata, info.volume_mounts) == (SandboxState.RUNNING, {}, [])
    assert info.cpu_count == int(sh(sandbox, "nproc"))
    assert info.started_at <= datetime.now(UTC) < info.end_at
    assert (info.lifecycle["on_timeout"], info.lifecycle["auto_resume"]) == ("kill", False)
    assert Sandbox.get_info(sandbox.sandbox_id) == info
    assert sandbox.sandbox_domain.partition(".")[2] == os.environ["E2B_DOMAIN"]
    assert sandbox.is_running()


def test_the_timeout_is_a_deadline(create):
    before = datetime.now(UTC)
    sandbox = create("base:default")
    counted_from = sandbox.get_info().end_at - timedelta(seconds=300)
    assert before - timedelta(seconds=1) <= counted_from <= datetime.now(UTC) + timedelta(seconds=1)

    assert_deadline_moves(sandbox, 1000, lambda: sandbox.set_timeout(1000))
    assert_deadline_moves(sandbox, 200, lambda: Sandbox.set_timeout(sandbox.sandbox_id, 200))
    assert_deadline_moves(sandbox, 500, lambda: sandbox.connect(timeout=500))

    deadline = sandbox.get_info().end_at
    Sandbox.connect(sandbox.sandbox_id, timeout=100)
    sh(sandbox, "true")
    assert sandbox.get_info().end_at == deadline

    with pytest.raises(e2b.SandboxException, match="400"):
        sandbox.set_timeout(-1)


def test_a_killed_sandbox_is_gone(create):
    label = {"label": unique("killed")}
    sandbox = create(metadata=label)
    waiting = sandbox.commands.run("sleep 600", background=True)
    assert sandbox.kill() is True

    assert Sandbox.kill(sandbox.sandbox_id) is False
    assert not sandbox.is_running()
    assert everything(Sandbox.list(SandboxQuery(metadata=label))) == []
    for call in (sandbox.get_info, sandbox.connect, sandbox.pause):
        with pytest.raises(e2b.SandboxNotFoundException):
            call()
    gone = e2b.SandboxNotRunningException if IS_NEW else e2b.TimeoutException
    for call in (sandbox.commands.run, sandbox.files.read, sandbox.files.list):
        with pytest.raises(gone):
            call("x")
    with pytest.raises(e2b.SandboxException):
        waiting.wait()


def test_a_with_block_kills():
    with Sandbox.create() as sandbox:
        assert sandbox.is_running()
    assert not sandbox.is_running()


@pytest.mark.parametrize("sandbox_id", [UNKNOWN_ID, "no-such-sandbox"])
def test_an_unknown_id_is_not_found(sandbox_id):
    assert Sandbox.kill(sandbox_id) is False
    for call in (Sandbox.get_info, Sandbox.connect, Sandbox.pause, Sandbox.create_snapshot):
        with pytest.raises(e2b.SandboxNotFoundException):
            call(sandbox_id)
    with pytest.raises(e2b.SandboxNotFoundException):
        Sandbox.set_timeout(sandbox_id, 60)
    with pytest.raises(e2b.SandboxException, match=r"404|not found"):
        Sandbox.get_metrics(sandbox_id)


def test_an_unknown_template_is_named():
    with pytest.raises(e2b.SandboxException, match=r"404.*no-such-template"):
        Sandbox.create("no-such-template")


def test_a_wrong_key_is_refused(sandbox):
    wrong = "e2b_" + "0" * 40
    with pytest.raises(e2b.AuthenticationException):
        Sandbox.create(api_key=wrong)
    with pytest.raises(e2b.AuthenticationException):
        Sandbox.kill(sandbox.sandbox_id, api_key=wrong)
    assert sandbox.is_running()


def test_mcp_is_refused_by_name():
    with pytest.raises(e2b.SandboxException, match=r"400.*(?i:mcp)"):
        Sandbox.create(mcp={"time": {}})


@new_only
def test_iam_is_refused_by_name():
    token = e2b.Secret.iam_token(audience="tests", token_type="JWT-SVID")
    with pytest.raises(e2b.SandboxException, match=r"400.*(?i:iam)"):
        Sandbox.create(iam={"tokens": {"mine": token}})


def test_two_sandboxes_behind_one_url_are_each_reached(create):
    made = {"one": create(envs={"WHO": "one"}), "two": create(envs={"WHO": "two"}, secure=False)}
    again = {name: Sandbox.connect(sandbox.sandbox_id) for name, sandbox in made.items()}
    assert len({sandbox.envd_api_url for sandbox in again.values()}) == 1

    for name, sandbox in again.items():
        sandbox.files.write("who", name)
        http.post(sandbox.upload_url("sent"), files={"file": f"to {name}".encode()}).raise_for_status()
    for name, sandbox in [*made.items(), *again.items()]:
        assert sh(sandbox, "echo $WHO $(cat who) $(cat sent)") == f"{name} {name} to {name}"
        assert sandbox.files.read("who") == http.get(sandbox.download_url("who")).text == name

    again["one"].kill()
    assert [sandbox.is_running() for sandbox in again.values()] == [False, True]
    assert not http.get(again["one"].download_url("who")).is_success


def test_a_list_is_newest_first_and_filtered(trio):
    group, (first, paused, last) = trio

    def listed(**query):
        return ids(everything(Sandbox.list(SandboxQuery(**query))))

    assert listed(metadata=group) == [last, paused, first]
    assert listed(metadata=group, state=[SandboxState.RUNNING]) == [last, first]
    assert listed(metadata=group, state=[SandboxState.PAUSED]) == [paused]
    assert listed(metadata=group, state=list(SandboxState)) == [last, paused, first]
    assert listed(metadata=group | {"a b&c=é": "2 %20+&=/é"}) == [last]
    assert listed(metadata=group | {"absent": "x"}) == []
    assert {first, paused, last} <= set(ids(everything(Sandbox.list())))


def test_a_listed_sandbox_agrees_with_its_info(trio):
    fields = ("template_id", "name", "metadata", "state", "started_at", "end_at", "cpu_count", "memory_mb")
    listed = everything(Sandbox.list(SandboxQuery(metadata=trio[0])))
    assert listed[0].metadata == trio[0] | {"a b&c=é": "2 %20+&=/é"}
    for item in listed:
        info = Sandbox.get_info(item.sandbox_id)
        assert [getattr(item, field) for field in fields] == [getattr(info, field) for field in fields]


def test_a_list_comes_in_pages(trio):
    group, (first, second, last) = trio
    query = SandboxQuery(metadata=group)
    assert [ids(page) for page in pages(Sandbox.list(query, limit=2))] == [[last, second], [first]]
    assert [len(page) for page in pages(Sandbox.list(query, limit=3))] == [3]

    paginator = Sandbox.list(query, limit=1)
    paginator.next_items()
    assert ids(everything(Sandbox.list(query, next_token=paginator.next_token))) == [second, first]
    with pytest.raises(e2b.SandboxException, match="400"):
        Sandbox.list(next_token="nonsense").next_items()


@new_only
def test_a_list_by_order_start_and_template(trio):
    group, made = trio

    def listed(order, **query):
        return ids(everything(Sandbox.list(SandboxQuery(metadata=group, **query), limit=2, order=order)))

    assert listed("asc") == listed("desc")[::-1] == made
    just_after_first = Sandbox.get_info(made[0]).started_at + timedelta(milliseconds=2)
    assert listed("asc", started_after=just_after_first) == made[1:]
    assert listed("asc", template="base") == made
    assert listed("asc", template="no-such-template") == []


def test_metrics_accumulate(sandbox):
    eventually(lambda: len(sandbox.get_metrics()) >= 2, "a second sample")
    info, samples = sandbox.get_info(), Sandbox.get_metrics(sandbox.sandbox_id)
    times = [sample.timestamp for sample in samples]
    assert times == sorted(set(times))
    for sample in samples:
        assert sample.cpu_count == info.cpu_count
        assert 0 <= sample.cpu_used_pct <= 100
        assert 0 < sample.mem_used < sample.mem_total <= info.memory_mb * 2**20
        assert 0 <= sample.disk_used < sample.disk_total

    second = timedelta(seconds=1)
    assert sandbox.get_metrics(start=times[1] - second, end=times[1] + second) == [samples[1]]
    assert sandbox.get_metrics(end=times[0] + second) == samples[:1]
    assert sandbox.get_metrics(start=times[-1] + timedelta(hours=1), end=times[-1] + timedelta(hours=2)) == []


@new_only
def test_a_size_is_chosen_at_create(create):
    sandbox = create(cpu_count=2, memory_mb=1024)
    info = sandbox.get_info()
    assert (info.cpu_count, info.memory_mb) == (2, 1024)
    cpus, memory_kib = map(int, sh(sandbox, "nproc; grep MemTotal /proc/meminfo | tr -dc 0-9").split())
    assert cpus == 2
    assert 850 < memory_kib / 1024 <= 1024


@new_only
def test_an_idempotency_key_makes_one_sandbox(create):
    key = unique("key")
    first, repeated = create(idempotency_key=key), create(idempotency_key=key)
    assert first.sandbox_id == repeated.sandbox_id
    assert sh(repeated, "echo reached") == "reached"


@new_only
def test_a_client_object_brings_its_own_key(sandbox):
    def info_with(key):
        return styled(e2b.E2B(api_key=key), "Sandbox").get_info(sandbox.sandbox_id)

    assert info_with(os.environ["E2B_API_KEY"]).sandbox_id == sandbox.sandbox_id
    with pytest.raises(e2b.AuthenticationException):
        info_with("e2b_" + "0" * 40)
