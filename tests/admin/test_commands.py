import json
import os
import stat
import subprocess
import sys

import pytest

from tests.harness.server import SPACE
from tests.harness.waiting import eventually

ADMIN_CLI = (sys.executable, "-P", "-c", "from space.cli.main import admin_main; admin_main()")


@pytest.fixture
def admin(server):
    return lambda *arguments, **options: server.cli("admin", *arguments, **options).stdout


def test_an_operator_sets_up_a_tenant_who_logs_in_elsewhere(server, admin, tmp_path):
    assert admin("orgs", "create", "Acme", "--vcpu", "4", "--memory", "2G").split()[-8:-4] == [
        "acme",
        "-",
        "4",
        "2048",
    ]
    quotas = json.loads(admin("orgs", "set", "acme", "--vcpu", "None", "--storage", "1T", "--json"))["quotas"]
    assert quotas == {"sandboxes": None, "vcpu": None, "memory_mib": 2048, "storage_mib": 2**20}
    admin("projects", "create", "web", "--org", "acme")
    key = admin("keys", "create", "ci", "--org", "acme", "--project", "web", "--expires-in", "90d").strip()

    def laptop(*arguments, program=SPACE, typed=b"", **env):
        env |= {"PATH": os.environ["PATH"], "XDG_CONFIG_HOME": str(tmp_path), "SPACE_CONFIG": "/dev/null"}
        done = subprocess.run([*program, *arguments], env=env, input=typed, capture_output=True)
        assert key.encode() not in done.stdout + done.stderr
        return (done.stdout + done.stderr).decode()

    assert "not valid" in laptop("admin", "login", server.url, typed=b"spk_wrong")
    assert not (saved := tmp_path / "space/contexts.json").exists()
    typed = f"\ufeff{key}\r\n".encode()
    assert "member of acme" in laptop("login", server.url, "--name", "Prod", program=ADMIN_CLI, typed=typed)
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600
    assert laptop("run", "--", "echo", "hi") == "hi\n"
    assert json.loads(laptop("admin", "usage", "--json"))["totals"]["running_seconds"] > 0
    assert "needs an operator's key" in laptop("admin", "nodes", "list")
    completing = {"_SPACE_ADMIN_CLI_COMPLETE": "complete_bash", "COMP_CWORD": "3"}
    assert laptop(program=ADMIN_CLI, COMP_WORDS="space-admin-cli contexts use p", **completing) == "prod\n"

    theirs = {"SPACE_API_URL": server.url, "SPACE_API_KEY": server.api_key}
    assert "default" in laptop("admin", "whoami", **theirs)
    assert "acme" in laptop("admin", "--context", "prod", "whoami", **theirs)
    assert "there are local, prod" in laptop("--context", "nowhere", "ls")
    assert "for this machine's server" in laptop("--context", "prod", "down")
    assert "for this machine's server" in laptop("--context", "prod", "secret", "rotate-key")
    assert "SPACE_API_URL is set" in laptop("admin", "contexts", "use", "prod", **theirs)
    admin("keys", "revoke", "web/ci", "--org", "acme")
    assert "not valid" in laptop("ls")
    assert admin("audit", "--org", "acme", "--limit", "1").split()[-3:] == ["revoke_api_key", "200", "web/ci"]
    laptop("admin", "logout")
    assert key not in saved.read_text()
    admin("orgs", "delete", "acme")


def test_a_pool_is_set_hit_and_deleted(server, admin):
    def pool():
        listed = server.http.get("/v1/pools").json()["data"]
        return next((each for each in listed if each["memory_mib"] == 384), None)

    assert "there is no template nope" in server.cli("admin", "pools", "set", "nope", "1", check=False).stderr
    server.client.create(memory_mib=384)
    admin("pools", "set", "base", "3", "--memory", "384")
    server.http.put("/v1/pools", json={"template": "base:latest", "vcpu": 1, "memory_mib": 384, "size": 1})
    eventually(lambda: (pool()["size"], pool()["ready"]) == (1, 1), "the pool to fill")
    server.client.create(memory_mib=384)
    assert "50% of 2" in admin("pools", "list")
    admin("pools", "delete", "base", "--memory", "384")
    assert pool() is None
    eventually(lambda: not any(each.size for each in server.pools()), "the pool to go")
    assert "set its size to 0" in server.cli("admin", "pools", "delete", check=False).stderr


def test_builds_are_listed_and_what_they_print_stays_text(server, admin, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM base\nRUN printf '\\033[2Jcleared\\n' && false \x1b[31m\n")
    assert server.cli("admin", "builds", "start", "broken", tmp_path, check=False).returncode
    table = admin("builds", "list", "--limit", "1")
    build_id, template, state, *_ = table.splitlines()[1].split()
    assert (template, state) == ("broken:latest", "failed")
    log = admin("builds", "logs", build_id)
    assert "cleared" in log
    assert "\x1b" not in table + log


def test_garbage_is_collected_on_request(server, admin):
    sandbox = server.client.create()
    sandbox.run("head -c 3000000 /dev/urandom > /root/noise")
    sandbox.suspend()
    before = set(server.stored("chunks"))
    sandbox.delete()
    assert json.loads(admin("gc", "--json")).keys() == {
        "records",
        "snapshots",
        "volumes",
        "templates",
        "chunks",
        "cache_bytes",
    }
    assert before - set(server.stored("chunks"))
    assert "base_snapshots" in admin("disk")
    assert not server.sql("SELECT FROM snapshots WHERE sandbox_id = $1", sandbox.id)
