"""SSH on port 443, which hosts offer for networks that close port 22."""

from space import policy
from tests.harness.lab import SSH

GIT = "GIT_SSH_COMMAND='ssh -v -o BatchMode=yes' git ls-remote ssh://git@ssh.test:443/project"
REACHED = "remote software version Lab"


def test_git_reaches_a_name_that_is_allowed_with_its_port_and_is_told_so_otherwise(lab, create):
    sandbox = create("ssh.test")
    assert "for SSH, the allow list needs ssh.test:443" in sandbox.run(GIT).stderr
    assert [event.ground for event in sandbox.egress_events(decision="deny")] == ["protocol"]

    sandbox.set_network_policy(policy(["*"], deny=["ssh.test:443"]))
    assert "denied by the rule ssh.test:443" in sandbox.run(GIT).stderr
    assert lab.seen("tcp") == []

    for allowed in (policy(["ssh.test:443"]), policy([SSH, "ssh.test"]), policy(["*"], deny=["other.test"])):
        sandbox.set_network_policy(allowed)
        assert REACHED in sandbox.run(GIT).stderr
    assert [each["greeting"][:15] for each in lab.seen("tcp")] == ["SSH-2.0-OpenSSH"] * 3


def test_an_ssh_greeting_opens_no_other_site_on_a_shared_address(lab, create):
    request = "SSH-2.0-x\\r\\nGET / HTTP/1.1\\r\\nHost: forbidden.test\\r\\n\\r\\n"
    script = f"exec 3<>/dev/tcp/allowed.test/443; printf '{request}' >&3; cat <&3"
    sandbox = create("allowed.test:443")
    assert "forbidden.test" not in sandbox.run(["bash", "-c", script]).stdout
    assert "tcp" in {event.kind for event in sandbox.egress_events(decision="allow")}
    assert lab.seen("http") == []
