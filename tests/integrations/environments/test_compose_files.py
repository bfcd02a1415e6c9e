"""How a Compose file is read, and what is refused."""

import random
import subprocess

import pytest

from space import InvalidRequest, TemplateInfo
from space.integrations.environments import SHARED_DIRECTORY, Options, load_compose
from space.integrations.environments.docker_project import compose_document
from space.integrations.environments.images import Image
from space.integrations.environments.interpolation import interpolate
from space.integrations.environments.prepared import docker_size_of, size_of

IMAGE = Image(
    TemplateInfo("i", [], "sha256:0", 1, None, None, entrypoint=["init"], cmd=["serve"], env={"A": "1"})
)


@pytest.fixture
def load(tmp_path):
    def load(*texts, **variables):
        paths = [tmp_path / f"{at}.yaml" for at in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_compose(paths, directory=tmp_path, variables=variables)

    return load


def one(keys):
    return f"services:\n  a: {{image: i, {keys}}}\n"


@pytest.mark.parametrize("seed", range(5))
def test_variables_expand_as_in_a_shell(seed):
    choose, variables = random.Random(seed).choice, {"SET": "x", "EMPTY": ""}

    def text(depth):
        name = choose(["SET", "EMPTY", "UNSET"])
        nested = [f"${{{name}{choose(['-', ':-', '+', ':+'])}{text(depth - 1)}}}"] * 3 if depth else []
        return choose(["", "a"]) + choose([f"${name}/", f"${{{name}}}", "b", *nested])

    texts = [text(3) for _ in range(100)]
    script = "\n".join(f'echo "{each}"' for each in texts)
    expected = subprocess.run(
        ["/bin/sh", "-c", script], env=variables, capture_output=True, text=True, check=True
    )
    assert [interpolate(each, variables) for each in texts] == expected.stdout.splitlines()


def test_dollars_and_required_variables():
    assert interpolate("$$A $ $1 {} ${A:-${B:?no}} ${A?no}", {"A": "$B"}) == "$A $ $1 {} $B $B"
    for text, message in [("${B:?give it}", "B is required: give it"), ("${", "name"), ("${A:-", "closing")]:
        with pytest.raises(InvalidRequest, match=message):
            interpolate(text, {})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_file_means_the_same_however_it_was_saved(load, encoding, ending):
    text = "services:\n  a:\n    image: i\n    command:\n      - |\n        é\n        b\n    restart: no"
    [service] = load(text.replace("\n", ending).encode(encoding)).services.values()
    assert (service.command, service.docker_keys) == (["é\nb\n"], {})


def test_values_stay_as_they_were_written(load):
    service = load(one("environment: {A: no, B: 3.10, C: 010, D: true, E: 7}, ports: [22:22]")).services["a"]
    assert service.env == {"A": "no", "B": "3.10", "C": "010", "D": "true", "E": "7"}
    assert service.ports == [22]


def test_where_a_services_variables_come_from(load, tmp_path):
    (tmp_path / ".env").write_text("DOT=dot\nGIVEN=overridden")
    (tmp_path / "vars").write_text("A=file\nB=file\nC=${B}-$DOT\nD='$DOT'")
    keys = "env_file: [vars, {path: absent, required: false}], environment: [A=$DOT, GIVEN, UNSET]"
    env = load(one(keys), GIVEN="given", SECRET="not asked for").services["a"].env
    assert env == {"A": "dot", "B": "file", "C": "file-dot", "D": "$DOT", "GIVEN": "given"}


def test_a_task_cannot_read_the_key_to_space(load, monkeypatch):
    monkeypatch.setenv("SPACE_API_KEY", "key")
    monkeypatch.setenv("SPACE_API_TOKEN", "")
    keys = "environment: [SPACE_API_KEY, E2B_API_KEY, A=$SPACE_API_KEY, EMPTY]"
    env = load(one(keys), SPACE_API_KEY="key", E2B_API_KEY="key", EMPTY="").services["a"].env
    assert env == {"A": "", "EMPTY": ""}


def test_files_merge_as_compose_merges_them(load):
    lower = one("command: [a], environment: [A=1, B=1], cap_add: [X], volumes: ['v:/v', 'w:/w']")
    upper = "x-a: &a {command: [b]}\n" + one("<<: *a, environment: {B: 2}, cap_add: [Y], volumes: ['x:/v']")
    service = load(lower, upper).services["a"]
    assert (service.command, service.env) == (["b"], {"A": "1", "B": "2"})
    assert service.docker_keys == {"cap_add": ["X", "Y"]}
    assert [mount.settings["source"] for mount in service.mounts] == ["x", "w"]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (one("devices: [/dev/kvm], runtime: nvidia, typo: 1"), ["a.devices", "a.runtime", "a.typo"]),
        (one("deploy: {replicas: 2}"), ["a.deploy.replicas"]),
        (one("deploy: {resources: {reservations: {devices: []}}}"), ["reservations.devices"]),
        (one("extends: {service: b}, pids_limit: 5"), ["a.extends", "a.pids_limit"]),
        (one("network_mode: host, pid: host"), ["a.network_mode", "a.pid"]),
        (one("extra_hosts: ['h:host-gateway']"), ["a.extra_hosts"]),
        (one("ports: ['53/udp', '1-9', 80]"), ["a.ports.0", "a.ports.1"]),
        (one("volumes: ['/etc:/a', '~/.ssh:/b', './c:/c:rshared']"), ["0.source", "1.source", "2.rshared"]),
        (one("healthcheck: {interval: 1s}"), ["a.healthcheck"]),
        (one("") + "include: [b]\nsecrets: {}\nx-space: {alow: [a]}", ["include", "secrets", "x-space.alow"]),
        (one("") + "volumes: {v: {external: true, driver_opts: {}}}", ["v.external", "v.driver_opts"]),
        (one("") + "networks: {n: {driver: macvlan}}", ["networks.n.driver"]),
    ],
)
def test_each_key_that_cannot_be_honoured_is_named(load, text, names):
    with pytest.raises(InvalidRequest, match="cannot honour") as raised:
        load(text)
    assert all(name in raised.value.message for name in names)
    assert raised.value.message.count("; ") == len(names) - 1


def test_a_link_in_the_project_does_not_bring_in_the_users_files(load, tmp_path):
    (tmp_path / "link").symlink_to("/etc")
    with pytest.raises(InvalidRequest, match="outside the project"):
        load(one("volumes: ['./link:/a']"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "mapping with the key services"),
        ("services: {}", "from 1 to 64 services"),
        ("services: {a: 1}", "services.a must be a mapping"),
        ("services: {a: {}}", "services.a.image must be given"),
        ("services: {'a b': {image: i}}", "a name is"),
        ("a: b\n password: hunter2: [", "line 2"),
        ("a: !!python/object/apply:os.system [x]", "line 1"),
        (b"\xff\x00", "not UTF-8"),
        pytest.param("#" * 2**20 + "\n", "longer than", id="long"),
        pytest.param("[" * 5000, "nested|line 1", id="deep"),
        ("a: &a [*a]", "nested more than"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25)), "more than"),
        (
            "a0: &a0 {b: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(50)),
            "from 1",
        ),
        (one("mem_limit: lots"), "a.mem_limit must be a size"),
        (one("healthcheck: {test: a, interval: 5}"), "interval must be a duration"),
        (one('command: "a \'b"'), "every quote closed"),
        (one("working_dir: here"), "absolute"),
        (one("env_file: absent"), "cannot read .*absent"),
        (one("networks: [absent]"), "no network absent"),
        (one("build: 'https://a.test/a.git'"), "a local directory"),
        (one("depends_on: {b: {condition: service_healthy}}") + "  b: {image: i}", "b needs a healthcheck"),
    ],
)
def test_bad_input_says_what_is_wrong(load, text, message):
    with pytest.raises(InvalidRequest, match=message) as raised:
        load(text)
    assert "hunter2" not in raised.value.message


@pytest.mark.parametrize(
    ("text", "needs_docker"),
    [
        (one("init: true, x-anything: 1, ports: [80], restart: no, read_only: false"), False),
        (one("") + "  b: {image: i, network_mode: none}", False),
        (one("") + "  b: {image: i, profiles: [debug], devices: []}", False),
        (one("") + "  b: {image: i}", True),
        (one("cap_drop: [ALL]"), True),
        (one("restart: always"), True),
        (one(f"volumes: ['{SHARED_DIRECTORY}/logs:/logs']"), True),
    ],
)
def test_docker_is_used_only_where_a_sandbox_will_not_do(load, text, needs_docker):
    assert load(text).needs_docker == needs_docker


@pytest.mark.parametrize(
    ("keys", "argv"),
    [
        ("", ["init", "serve"]),
        ("command: a 'b c'", ["init", "a", "b c"]),
        ("command: []", ["init"]),
        ("entrypoint: other", ["other"]),
        ("entrypoint: '', command: [a]", ["a"]),
    ],
)
def test_what_a_service_runs(load, keys, argv):
    assert IMAGE.argv(load(one(keys)).services["a"]) == argv


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("build: .", None),
        ("build: {target: next}", (["a", "b"], 2, 3)),
        ("build: {target: next}, healthcheck: {retries: 9}", (["a", "b"], 2, 9)),
        ("build: {target: next}, healthcheck: {disable: true}", None),
        ("build: {target: shell}", (["/bin/sh", "-c", "c || d"], 30, 3)),
    ],
)
def test_a_dockerfiles_health_check_counts(load, tmp_path, keys, expected):
    (tmp_path / "Dockerfile").write_text(
        'FROM i AS first\nHEALTHCHECK --interval=2s CMD ["a", "b"]\nFROM first AS next\n'
        "FROM first as shell\nHEALTHCHECK CMD c || d\nFROM i"
    )
    check = load(one(keys)).services["a"].health_check
    assert (check and (check.argv, check.interval_s, check.retries)) == expected


def test_limits_decide_the_size(load):
    def sizes(size):
        return size["vcpu"], size["memory_mib"]

    text = one("cpus: 2.5, mem_limit: 1.5GB") + "  b: {image: i, deploy: {resources: {limits: {memory: 6m}}}}"
    project = load(text)
    a, b = project.services.values()
    assert sizes(size_of(a, Options(), has_own_size=True)) == (3, 1536)
    assert sizes(size_of(a, Options(vcpu=1), has_own_size=False)) == (1, 1536)
    assert sizes(size_of(b, Options(), has_own_size=False)) == (2, 128)
    assert sizes(size_of(b, Options(), has_own_size=True)) == (None, 128)
    assert sizes(docker_size_of(project, Options(), 1)) == (3, 1536 + 6 + 512)
    assert docker_size_of(project, Options(disk_mib=64), 100)["disk_mib"] == 64 + 2048 + 2 * 100


def test_docker_gets_the_images_settings_and_copies_of_local_paths(load):
    project = load(one("environment: [B=2], volumes: ['./a:/a:ro'], cap_drop: [ALL]"))
    service = compose_document(project, {"a": IMAGE}, {"a": {}})["services"]["a"]
    assert (service["environment"], service["command"]) == ({"A": "1", "B": "2"}, ["init", "serve"])
    assert service["cap_drop"] == ["ALL"]
    assert service["volumes"][1]["source"].startswith("/srv/space/copies/")
    assert service["volumes"][1]["read_only"]
