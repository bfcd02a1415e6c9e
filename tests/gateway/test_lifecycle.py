"""A sandbox's policy and secrets across its suspensions and forks."""

import time

import pytest

from space import credential, policy
from tests.harness.guest import curl

# It asks the moment that it finds its clock has jumped, which is before the wake has been answered.
EAGER = """
import time, urllib.request
last = time.time()
print("waiting", flush=True)
while (now := time.time()) - last < 4:
    last = now
    time.sleep(0.001)
for name in ("other.test", "allowed.test"):
    try:
        print(urllib.request.urlopen(f"https://{name}/").status)
    except OSError:
        print("refused")
"""


@pytest.mark.parametrize(
    ("runtime", "action"), [("gvisor", "pause"), ("gvisor", "suspend"), ("qemu", "suspend")]
)
def test_changes_made_meanwhile_hold_from_the_first_packet(lab, server, create, runtime, action):
    server.client.set_secret("token", "the old value", hosts="other.test")
    sandbox = create("allowed.test", runtime=runtime)
    process = sandbox.stream(["python3", "-c", EAGER])
    next(iter(process))
    getattr(sandbox, action)()
    sandbox.set_network_policy(policy(credentials=[credential("token", "other.test")]))
    server.client.set_secret("token", "the new value")
    time.sleep(4.5)
    sandbox.wake()
    assert process.wait().stdout.split() == ["200", "refused"]
    assert [request["headers"]["authorization"] for request in lab.seen("http")] == ["Bearer the new value"]


def test_a_fork_has_the_policy_and_not_its_parents_own_secrets(lab, server, create):
    sandbox = create("allowed.test", credentials=[credential("token", "other.test")])
    server.client.set_secret("token", "the parent's alone", sandbox_id=sandbox.id, hosts="other.test")
    snapshot = sandbox.checkpoint()
    [child] = sandbox.fork()
    sandbox.rollback(snapshot)
    for each in (child, sandbox):
        curl(each, "https://allowed.test/", "https://other.test/")
    sent = [
        (request["headers"]["host"], request["headers"].get("authorization")) for request in lab.seen("http")
    ]
    assert sent == [
        ("allowed.test", None),
        ("allowed.test", None),
        ("other.test", "Bearer the parent's alone"),
    ]
    assert {event.sandbox_id for event in child.egress_events()} == {child.id}
    # A snapshot grants nothing.
    assert server.client.create(snapshot=snapshot.id).network_policy() is None
    server.client.delete_snapshot(snapshot)
