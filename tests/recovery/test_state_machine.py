"""Any sequence of requests, repeated, concurrent or cut short, against a model of what each must do."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.harness.requests import delete_all, request, run, state_of
from tests.harness.waiting import eventually

pytestmark = pytest.mark.timeout(1800)

MOST = 4
# Written apart from the product's table, which it checks. None: the sandbox stays as it is.
LEADS_TO = {
    "pause": "paused",
    "suspend": "suspended",
    "wake": "running",
    "rollback": "running",
    "checkpoint": None,
    "fork": None,
}

which = st.integers(0, MOST)
crash = st.none() | st.tuples(st.integers(1, 9), st.sampled_from(["api", "worker", "gateway", "postgres"]))


@dataclass
class Model:
    state: str = "running"
    value: str = ""
    snapshots: dict = field(default_factory=dict)


class Lifecycle(RuleBasedStateMachine):
    def __init__(self, crashes):
        super().__init__()
        self.crashes, self.server = crashes, crashes.server
        self.sandboxes = {}

    def pick(self, number):
        return list(self.sandboxes.items())[number % len(self.sandboxes)]

    def ask(self, sandbox_id, action, crash, body=None):
        """Twice at once with one key, which must make one operation."""
        key = secrets.token_hex(8)
        self.crashes.most_machines = len(self.sandboxes) + (action in ("create", "fork"))
        if action == "create" and crash and crash[1] == "postgres":
            self.crashes.most_machines += 1  # That of a create which was lost before it was acknowledged.
        with self.crashes.at(*crash or (0, "api")), ThreadPoolExecutor(2) as pool:
            first, second = pool.map(lambda _: request(self.server, sandbox_id, action, body, key), range(2))
        assert first.get("operation_id") == second.get("operation_id")
        return first

    def apply(self, sandbox_id, action, reply, body=None):
        model = self.sandboxes[sandbox_id]
        if (action, model.state) == ("pause", "suspended"):
            assert reply["code"] == "conflict"
            return
        assert reply["operation"]["state"] == "succeeded", reply
        model.state = LEADS_TO[action] or model.state
        if action == "checkpoint":
            model.snapshots[reply["snapshot_id"]] = model.value
        elif action == "rollback":
            model.value = model.snapshots[body["snapshot_name"]]
        elif action == "fork":
            self.sandboxes[reply["sandbox_ids"][0]] = Model(value=model.value)

    @initialize()
    def begin(self):
        self.create(None)

    @precondition(lambda self: len(self.sandboxes) < 2)
    @rule(crash=crash)
    def create(self, crash):
        self.sandboxes[self.ask(None, "create", crash)["sandbox_id"]] = Model()
        live = sum(model.state != "suspended" for model in self.sandboxes.values())
        eventually(lambda: len(self.server.cgroup.children()) == live, "any orphan to go")

    @rule(
        number=which, action=st.sampled_from(["suspend", "wake", "pause", "checkpoint", "fork"]), crash=crash
    )
    def act(self, number, action, crash):
        sandbox_id, _ = self.pick(number)
        if action != "fork" or len(self.sandboxes) < MOST:
            self.apply(sandbox_id, action, self.ask(sandbox_id, action, crash))

    @precondition(lambda self: any(model.snapshots for model in self.sandboxes.values()))
    @rule(crash=crash)
    def roll_back(self, crash):
        sandbox_id, model = next(item for item in self.sandboxes.items() if item[1].snapshots)
        body = {"snapshot_name": next(iter(model.snapshots))}
        self.apply(sandbox_id, "rollback", self.ask(sandbox_id, "rollback", crash, body), body)

    @rule(
        number=which,
        actions=st.lists(st.sampled_from(["suspend", "wake", "pause", "checkpoint"]), min_size=2, max_size=4),
        crash=crash,
    )
    def race(self, number, actions, crash):
        """In whatever order they were accepted, they must have had the effect of that order."""
        sandbox_id, _ = self.pick(number)
        with self.crashes.at(*crash or (0, "api")), ThreadPoolExecutor(4) as pool:
            replies = list(
                pool.map(lambda action: (action, request(self.server, sandbox_id, action)), actions)
            )
        assert all(action == "pause" for action, reply in replies if "operation" not in reply)
        accepted = [(action, reply) for action, reply in replies if "operation" in reply]
        for action, reply in sorted(accepted, key=lambda pair: pair[1]["operation"]["completed_at"]):
            self.apply(sandbox_id, action, reply)

    @rule(number=which)
    def write(self, number):
        sandbox_id, model = self.pick(number)
        self.apply(sandbox_id, "wake", self.ask(sandbox_id, "wake", None))
        self.agrees_with_the_model()
        model.value = secrets.token_hex(4)
        run(self.server, sandbox_id, f"printf {model.value} | tee /dev/shm/value >/value")

    @precondition(lambda self: len(self.sandboxes) > 1)
    @rule(number=which, crash=crash)
    def delete(self, number, crash):
        sandbox_id, _ = self.pick(number)
        assert self.ask(sandbox_id, "delete", crash)["operation"]["state"] == "succeeded"
        del self.sandboxes[sandbox_id]
        assert state_of(self.server, sandbox_id) is None

    @invariant()
    def agrees_with_the_model(self):
        for sandbox_id, model in self.sandboxes.items():
            assert state_of(self.server, sandbox_id) == model.state
            if model.state == "running":
                assert run(self.server, sandbox_id, "cat /dev/shm/value /value") == 2 * model.value

    def teardown(self):
        try:
            self.server.empty_cache()  # An acknowledged suspend must be in the object store.
            for sandbox_id in self.sandboxes:
                self.apply(sandbox_id, "wake", self.ask(sandbox_id, "wake", None))
            self.agrees_with_the_model()
        finally:
            delete_all(self.server)


@pytest.mark.parametrize(
    "sequences", [pytest.param(4, marks=pytest.mark.slow), pytest.param(24, marks=pytest.mark.exhaustive)]
)
def test_the_lifecycle(crashes, sequences):
    chosen = settings(
        max_examples=sequences,
        stateful_step_count=14,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Lifecycle(crashes), settings=chosen)
