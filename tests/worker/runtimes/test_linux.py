"""What programs expect of any Linux: a controlling terminal, poll, identifiers and setuid."""

import uuid

import pytest

from tests.harness.terminal import until

RANDOM = "/proc/sys/kernel/random"
CHANGES_EVENTS = """
import ctypes, os, struct
entry = ctypes.create_string_buffer(asked := struct.pack("ihh", 1, 4, 0), 8)
ctypes.CDLL(None).poll(entry, 1, 0)
print(entry.raw[:6] != asked[:6], os.environ.get("EVENT_NOPOLL"))
"""


@pytest.mark.parametrize("user", ["root", "user"])
def test_dev_tty_is_the_commands_terminal_whatever_its_streams_are(sandbox, user):
    script = "echo hello >/dev/tty; read a </dev/tty; echo $a$a >/dev/tty"
    process = sandbox.stream(f"sh -c '{script}' </dev/null >/dev/null 2>&1; exit", pty=True, user=user)
    until(process, b"hello")
    process.write("ab\n")
    until(process, b"abab")
    without = sandbox.run("echo hello >/dev/tty", user=user)
    assert (without.exit_code != 0, without.stdout) == (True, "")
    assert sandbox.run("sudo id -u", pty=True, user=user).stdout.split() == ["0"]


def test_libevent_avoids_a_poll_that_would_make_it_spin_also_after_sudo_and_login(sandbox, is_debians_gvisor):
    sandbox.files.write("/tmp/poll.py", CHANGES_EVENTS)
    run = "python3 /tmp/poll.py"
    script = f"{run}; sudo {run}; env -i sh -lc '{run}'"
    expected = "True 1" if is_debians_gvisor else "False None"
    assert sandbox.run(script, user="user").check().stdout.splitlines() == [expected] * 3


def test_sudo_keeps_the_values_that_space_gave_and_none_of_the_callers(sandbox):
    script = "JAVA_TOOL_OPTIONS=-javaagent:/mine PIP_CERT=/mine sudo env"
    kept = sandbox.run(script, user="user").check().stdout
    assert "SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt" in kept.splitlines()
    assert "/mine" not in kept


def test_each_sandbox_has_a_boot_id_that_it_keeps(create):
    def boot_id(sandbox):
        return uuid.UUID(sandbox.run(f"cat {RANDOM}/boot_id", user="user").check().stdout.strip())

    first, second = create(), create()
    assert boot_id(first).version == 4
    assert (known := boot_id(first)) != boot_id(second)
    # Its processes go on in the fork, and may have noted it.
    assert boot_id(first.fork()[0]) == boot_id(first) == known


def test_the_kernel_gives_random_numbers_and_never_the_same_uuid(sandbox, is_debians_gvisor):
    assert sandbox.run(f"cat {RANDOM}/entropy_avail {RANDOM}/poolsize").stdout.split() == ["256", "256"]
    uuids = sandbox.run(f"cat {RANDOM}/uuid {RANDOM}/uuid", user="user").stdout.split()
    assert len(set(map(uuid.UUID, uuids))) == len(uuids) == (0 if is_debians_gvisor else 2)


def test_setuid_programs_work_as_on_linux(create, is_debians_gvisor):
    if is_debians_gvisor:
        pytest.skip("it ignores setuid bits")
    sandbox, old, new = create(), "the-old-password", "a-different-one-9"
    sandbox.run(f"echo user:{old} | chpasswd; echo root:{old} | chpasswd").check()
    sandbox.run("echo 'user ALL=(ALL) /usr/bin/id' >/etc/sudoers.d/user; gpasswd -d user sudo").check()

    def as_user(script, *typed):
        return sandbox.run(script, user="user", input="".join(f"{line}\n" for line in typed))

    assert as_user("command -v sudo").stdout == "/usr/bin/sudo\n"
    assert as_user("su -c 'id -u'", old).stdout == "0\n"
    as_user("passwd", old, new, new).check()
    assert as_user("sudo -S id -u", new).stdout == "0\n"
    assert as_user("sudo -S true", new).exit_code == 1
    # As on a disk that was last used on a gVisor without setuid.
    sandbox.run("ln -s /.space/bin/sudo /usr/local/bin/sudo").check()
    assert as_user("/usr/local/bin/sudo -S id -u", new).stdout == "0\n"


def test_a_user_namespace_gives_no_power_over_the_sandboxs_network(sandbox):
    """With the host's address or a raw socket, a user could speak to the guest agent as the host does."""
    add = "ip address add 192.0.0.6/32 dev lo"
    listen = "python3 -c 'import socket; socket.socket(socket.AF_PACKET, socket.SOCK_RAW)'"
    for script in (add, listen):
        refused = sandbox.run(f"unshare --user --map-root-user {script}", user="user")
        assert "Operation not permitted" in refused.stderr
    sandbox.run(f"{add} && {add.replace(' add ', ' delete ')}").check()
