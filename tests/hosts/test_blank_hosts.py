"""Space on freshly installed hosts, used as the README and docs/production.md say."""

import pytest

# Only a hang reaches the limit: the first test of each host boots it and sets it up, under emulation.
pytestmark = [pytest.mark.hosts, pytest.mark.timeout(6 * 3600)]

SLICE = "/sys/fs/cgroup/space.slice"
SERVICES = r"^[^ ]*/(python -P -m space\.|postgres -D)"


def cgroups_of(host, pattern):
    """Of the processes whose command lines match."""
    listed = host.run(f"ps -o cgroup:200= -p $(pgrep -d, -f '{pattern}')")
    return {line.strip().removeprefix("0::") for line in listed.splitlines()}


def scope_of(host):
    """Its cgroup, if systemd has delegated it."""
    delegate, cgroup = (
        host.run(f"systemctl show -P {name} 'space-*.scope'") for name in ("Delegate", "ControlGroup")
    )
    assert delegate == "yes"
    return cgroup


def with_process(host, name):
    """Creates a sandbox, and gives a check that the process started in it still runs."""
    host.run(f"bin/space create --name {name} --idle-timeout 1h")
    pid = host.run(f"bin/space exec {name} -- sh -c 'sleep 99999 >/dev/null 2>&1 & echo $!'")
    return lambda: host.run(f"bin/space exec {name} -- cat /proc/{pid}/comm") == "sleep"


def assert_sandboxes_are_in(host, scope):
    found = cgroups_of(host, "^runsc-sandbox")
    assert found
    assert all(cgroup.startswith(f"{scope}/") for cgroup in found)
    for cgroup in found:
        limits = host.run(f"cd /sys/fs/cgroup{cgroup}; cat memory.max cpu.max pids.max")
        assert "max" not in limits
    assert host.run("ls -d /sys/fs/cgroup/space*") == SLICE


def assert_nothing_is_left(host):
    host.run(f"while ls -d {SLICE}/*.scope 2>/dev/null; do ((++tries < 60)); sleep 1; done")
    assert host.run("systemctl list-units --all --no-legend 'space-*'") == ""
    assert host.run("pgrep -af '[r]unsc|[b]wrap|[s]leep infinity'", check=False) == ""


def test_it_is_a_host_of_today(host):
    assert host.run(". /etc/os-release; echo $ID $VERSION_ID") == "debian 13"
    assert host.run("cat /proc/1/comm; stat -fc %T /sys/fs/cgroup; aa-enabled").split() == [
        "systemd",
        "cgroup2fs",
        "Yes",
    ]
    assert "/session-" in host.run("cat /proc/self/cgroup")
    assert host.run("apt-get indextargets --no-release-info --format '$(REPO_URI)'").startswith(
        "mirror+file:"
    )


def test_the_readmes_first_command_prints_42(first_run):
    assert first_run == "42"


def test_apparmor_still_confines_everyone_elses_bubblewrap(space):
    as_nobody = "setpriv --reuid=nobody --regid=nogroup --clear-groups"
    label = space.run(f"{as_nobody} bwrap --dev-bind / / cat /proc/self/attr/current")
    assert label == ("bwrap//&unpriv_bwrap (enforce)" if space.confines_bubblewrap else "unconfined")
    # What each of Space's jails does first.
    changed = space.run(f"bwrap --dev-bind / / {as_nobody} id -un", check=False)
    assert changed == ("" if space.confines_bubblewrap else "nobody")


def test_apt_works_in_a_sandbox(space):
    script = "sudo apt-get update -qq --error-on=any && cd /tmp && apt-get download -qq hello && ls hello_*"
    assert space.run(f"bin/space run --profile packages -- sh -c '{script}'").endswith(".deb")


def test_from_a_login_all_runs_in_a_delegated_scope_that_outlives_it(space):
    is_running = with_process(space, "login")
    scope = scope_of(space)
    assert cgroups_of(space, SERVICES) == {f"{scope}/server"}

    space.run("systemctl daemon-reload")
    space.end_session()
    assert_sandboxes_are_in(space, scope)
    assert is_running()

    space.run("bin/space rm login; bin/space down")
    assert_nothing_is_left(space)


def test_under_the_unit_a_sandbox_outlives_a_crash_and_a_reboot(space):
    space.run("bin/space down")
    space.run("ln -sf /opt/space/bin/space /usr/local/bin/space")
    space.run("cp /opt/space/deploy/systemd/space.service /etc/systemd/system/")
    space.run("systemctl enable --now space")
    is_running = with_process(space, "unit")
    assert cgroups_of(space, SERVICES) == {"/space.slice/space.service"}
    assert_sandboxes_are_in(space, scope_of(space))

    holder = f"$(cat {SLICE}/*.scope/holder/cgroup.procs)"
    space.run(f"kill -KILL {holder} $(pgrep -f '^[^ ]*python -P -m space.host')")
    space.run("until [ $(systemctl show -P NRestarts space) != 0 ]; do sleep 1; done; systemctl start space")
    assert space.run("systemctl show -P NRestarts space") == "1"
    assert space.run(f"cat /proc/{holder}/comm") == "sleep"
    assert " running " in space.run("space ls | grep -w unit")
    assert is_running()

    space.reboot()
    assert space.run("systemctl is-active space") == "active"
    assert " suspended " in space.run("space ls | grep -w unit")
    assert is_running()

    space.run("space rm unit; systemctl disable --now space")
    assert space.run("systemctl show -P Result space") == "success"
    assert_nothing_is_left(space)
