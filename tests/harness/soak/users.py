"""Users who each keep some sandboxes busy, and know at every moment what those must hold."""

import random
import time
from dataclasses import dataclass, field, replace

from tests.harness.counter import SCRIPT
from tests.harness.soak import resources
from tests.harness.soak.calls import SHAPE, E2bCalls
from tests.harness.waiting import eventually

_FETCH = "curl -sS --max-time 20 --retry 30 --retry-delay 1 --retry-all-errors https://allowed.test/"
_DENIED = "curl -sS --max-time 20 https://forbidden.test/"
_STATE_AFTER = {"pause": "paused", "suspend": "suspended", "wake": "running"}


@dataclass
class Model:
    state: str = "running"
    memory: str = ""
    file: bytes = b""
    checkpoint: tuple = field(default=(), repr=False)


class User:
    def __init__(self, calls, seed, min_live):
        """`min_live` of its sandboxes always have a machine."""
        self.calls, self.e2b, self.random, self.min_live = (
            calls,
            E2bCalls(calls),
            random.Random(seed),
            min_live,
        )
        self.sandboxes = {}

    def fill(self):
        while len(self._live()) <= self.min_live:
            if sandbox_id := self._random_api().create(["allowed.test"]):
                self.sandboxes[sandbox_id] = Model()
                self._change(sandbox_id)

    def step(self):
        self.fill()
        sandbox_id = self.random.choice(list(self.sandboxes))
        state = self.sandboxes[sandbox_id].state
        if len(self.sandboxes) > self.min_live + 3:
            self.delete(sandbox_id)
        elif state != "running":
            self._transition("wake", sandbox_id)
            self.check(sandbox_id)
        else:
            weights = {
                lambda each: self._transition("pause", each): 20,
                lambda each: self._transition("suspend", each): 3,
                self._change: 2,
                self._fetch: 1,
                self._fork: 1,
                self._hog: 1,
                self._kill_runtime: 1,
                self._checkpoint_or_roll_back: 2,
                self.delete: 1,
            }
            self.random.choices(list(weights), list(weights.values()))[0](sandbox_id)

    def tour(self, creates):
        """Does every operation once, and then this many creates."""
        self.fill()
        [sandbox_id] = self.sandboxes
        for action in ("pause", "wake", "suspend", "wake"):
            self._transition(action, sandbox_id)
        for operation in (
            self._fetch,
            self._fork,
            self._checkpoint_or_roll_back,
            self._checkpoint_or_roll_back,
        ):
            operation(sandbox_id)
        for operation in (self._hog, self._kill_runtime):
            operation(sandbox_id)
        for _ in range(creates):
            self.leave()
            self.fill()
        self.leave()

    def check(self, sandbox_id):
        model, api = self.sandboxes[sandbox_id], self._random_api()
        assert self.calls.state_of(sandbox_id) == model.state, sandbox_id
        if model.state == "running":
            assert api.run(sandbox_id, "cat /dev/shm/value || true") == model.memory, sandbox_id
            assert api.read(sandbox_id, "/root/file") == model.file, sandbox_id

    def delete(self, sandbox_id):
        self._drop_checkpoint(self.sandboxes.pop(sandbox_id))
        assert self._random_api().operate("delete", sandbox_id)
        self.calls.request(
            "GET", f"/v1/sandboxes/{sandbox_id}", retry_if=lambda response: response.status_code != 404
        )

    def leave(self):
        for sandbox_id in list(self.sandboxes):
            self._transition("wake", sandbox_id)
            assert self.sandboxes[sandbox_id].state == "running"
            self.check(sandbox_id)
            self.delete(sandbox_id)

    def sync(self):
        for sandbox_id, model in self.sandboxes.items():
            if model.state == "running":
                self._change(sandbox_id)
                self.calls.run(sandbox_id, "sync")

    def recover(self):
        """Starts its sandboxes again after a power cut."""
        for sandbox_id, model in self.sandboxes.items():
            if model.state != "suspended":
                self._start_again(sandbox_id)

    def _hog(self, sandbox_id):
        hog = self.random.choice(("tail /dev/zero", "dd if=/dev/zero of=/dev/null bs=512M count=1"))
        self.calls.run(sandbox_id, hog)
        self.calls.count("memory hogs")
        self.check(sandbox_id)

    def _kill_runtime(self, sandbox_id):
        resources.cgroup_of(self.calls.server, sandbox_id).kill()
        self._start_again(sandbox_id)
        self.calls.count("runtimes killed")

    def _start_again(self, sandbox_id):
        eventually(
            lambda: self.calls.state_of(sandbox_id) in ("failed", "stopped"), f"the end of {sandbox_id}"
        )
        while not self.calls.operate("start", sandbox_id):
            time.sleep(0.5)
        model = self.sandboxes[sandbox_id]
        model.state, model.memory = "running", ""
        self.check(sandbox_id)

    def _live(self):
        return [model for model in self.sandboxes.values() if model.state != "suspended"]

    def _random_api(self):
        return self.random.choice((self.calls, self.calls, self.e2b))

    def _transition(self, action, sandbox_id):
        model = self.sandboxes[sandbox_id]
        if (self.calls if action == "pause" else self._random_api()).operate(action, sandbox_id):
            model.state = _STATE_AFTER[action]
        assert self.calls.state_of(sandbox_id) == model.state, f"{sandbox_id} after {action}"

    def _change(self, sandbox_id):
        model, api = self.sandboxes[sandbox_id], self._random_api()
        model.memory, model.file = self.random.randbytes(8).hex(), self.random.randbytes(100_000)
        api.run(sandbox_id, f"printf {model.memory} >/dev/shm/value")
        api.write(sandbox_id, "/root/file", model.file)

    def _fetch(self, sandbox_id):
        assert self._random_api().run(sandbox_id, f"{_FETCH}; {_DENIED}") == "allowed.test\n", sandbox_id
        self.calls.count("egress")

    def _fork(self, sandbox_id):
        if reply := self.calls.operate("fork", sandbox_id):
            [child] = reply["sandbox_ids"]
            self.sandboxes[child] = replace(self.sandboxes[sandbox_id], checkpoint=())
            self.check(child)

    def _checkpoint_or_roll_back(self, sandbox_id):
        model = self.sandboxes[sandbox_id]
        if not model.checkpoint:
            if reply := self.calls.operate("checkpoint", sandbox_id):
                model.checkpoint = (reply["snapshot_id"], model.memory, model.file)
                self._change(sandbox_id)
        elif self.calls.operate("rollback", sandbox_id, {"snapshot_name": model.checkpoint[0]}):
            _, model.memory, model.file = model.checkpoint
            self._drop_checkpoint(model)
        self.check(sandbox_id)

    def _drop_checkpoint(self, model):
        if model.checkpoint:
            assert self.calls.request("DELETE", f"/v1/snapshots/{model.checkpoint[0]}").status_code in (
                200,
                404,
            )
        model.checkpoint = ()


class Listener:
    """Follows one command through the SDK for the whole run, while its sandbox sleeps and wakes."""

    def __init__(self, calls, client, seed):
        self.calls, self.random = calls, random.Random(seed)
        self.id = calls.operate("create", None, SHAPE)["sandbox_id"]
        self._process = client.connect(self.id).stream(["python3", "-S", "-c", SCRIPT])
        self._numbers = self._read()

    def fill(self):
        next(self._numbers)

    def step(self):
        if self.calls.operate(self.random.choice(("pause", "suspend")), self.id):
            while not self.calls.operate("wake", self.id):
                pass
        for _ in range(100):
            next(self._numbers)
            self.calls.count("lines of resumed streams")

    def leave(self):
        self._process.detach()
        assert self.calls.operate("delete", self.id)

    def _read(self):
        last, rest = 0, b""
        for output in self._process:
            *lines, rest = (rest + output.data).split(b"\n")
            for line in lines:
                assert int(line.split()[0]) == last + 1, f"{line} after {last}"
                last += 1
                yield
        raise AssertionError("the counter has ended")
