"""Every route of the OpenAPI document, with each wrong credential. The lists here are written out, so that
opening a new route to anyone takes a change to this file."""

import re
from uuid import UUID

import pytest

from space.api.e2b.app import MANAGEMENT
from space.control.keyring import Keyring
from space.control.services.tokens import TokenClaims
from space.model.credentials import Credential
from space.model.ids import IdKind, uuid7
from tests.harness.e2b_box import Box
from tests.harness.http import new_command
from tests.harness.tenants import tenant_of
from tests.harness.waiting import eventually

EVENTS = "GET /v1/sessions/{session_id}/events"
WITHOUT_A_KEY = {"POST /v1/sign-in", EVENTS}
FOR_READERS = re.compile(
    r"""GET\ /v1/(
        whoami | usage(/sandboxes)? | environments | secrets | egress-(events|profiles) | lifecycle-events
        | (snapshots|templates|volumes)(/\{\w+\})? | template-builds(/\{\w+\}(/logs)?)?
        | operations(/\{\w+\}(/events)?)? | queue
        | sandboxes:find | sandboxes(/\{\w+\}(
            /(snapshots|sessions)(/\{\w+\})? | /(lifecycle-events|ports|stats|family)
            | /network-policy(/suggestion)?
        )?)?
    ) | POST\ /v1/(sign-in-links|sign-out)""",
    re.VERBOSE,
)
FOR_ADMINS = re.compile(r"\w+ /v1/(projects|api-keys|audit-events).*|PATCH /v1/secrets/.*")
FOR_OPERATORS = re.compile(r"\w+ /v1/(nodes|cluster-|pools|organizations|garbage|disks|egress-profiles/).*")
OF_THE_ORGANIZATION = re.compile(r"\w+ (/v\d)?/template.*")

# A value for every field that some route requires, so that a request gets as far as its resource.
FIELDS = {
    "snapshot_name": "kept",
    "timeout": "1h",
    "command": ["true"],
    "signal": 15,
    "code": "1",
    **dict.fromkeys(("path", "old_path", "new_path"), "/tmp"),
    "length": 1,
    **dict.fromkeys(("old_text", "new_text", "pattern"), "x"),
    "data_base64": "",
    "entries": [{"path": "/tmp/x", "data_base64": ""}],
    "port": 80,
    "count": 1,
    "metadata": {"owner": "victim"},
    "template": "private",
    "to": "stolen",
    "image": "-",
    "digest": "sha256:" + "0" * 64,
    "bucket": "s3://bucket",
    "name": "private",
    "value": "long enough",
    "hosts": ["api.example.com"],
    "rate_limit_per_minute": 1,
    "size": 0,
    "allow": [],
}
ONE_OF = {"UpdateSandbox": {"metadata": {}}}


@pytest.fixture(scope="module")
def victim(shared_server):
    """With one of everything."""
    with tenant_of(shared_server) as tenant:
        sandbox = tenant.client.create(
            name=FIELDS["name"], metadata=FIELDS["metadata"], network_policy={"egress": {}}
        )
        command = new_command(tenant, sandbox, "sleep 600")
        sandbox.run("curl -s http://denied.test")  # For the egress log.
        tenant.volume_id = tenant.client.volumes.create("private", size_mib=16).id
        tenant.client.templates.tag("base", "private")
        tenant.client.set_secret("private", FIELDS["value"], hosts=FIELDS["hosts"])
        tenant.http.post("/v1/projects", json={"name": "private"}).raise_for_status()
        build = {"template": "private", "dockerfile": "FROM base"}
        checkpoint = tenant.http.post(f"/v1/sandboxes/{sandbox.id}:checkpoint", json={"name": "kept"}).json()
        eventually(tenant.client.snapshots, "the checkpoint")
        tenant.token = command["attach"]["token"]
        tenant.ids = {
            "sandbox_id": sandbox.id,
            **dict.fromkeys(("session_id", "process_id"), command["session_id"]),
            **{name: checkpoint[name] for name in ("operation_id", "snapshot_id")},
            "build_id": tenant.http.post("/v1/template-builds", json=build).json()["id"],
            "key_id": tenant.admin["id"],
            "name": "private",
            "port": "80",
            "pid": "1",
            "context_id": "python",
        }
        assert "completed" in tenant.http.get(f"/v1/template-builds/{tenant.ids['build_id']}/logs").text
        yield tenant
        assert sandbox.info().state == "running"


def walker(server, known_ids):
    """Returns a function that calls each wanted route with a secret, and gives the answers by route."""
    document = server.http.get("/openapi.json").json()

    def body_of(route):
        schema = route.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema")
        if not schema:
            return None
        model = document["components"]["schemas"].get(schema.get("$ref", "").rpartition("/")[2], {})
        one_of = ONE_OF.get(model.get("title"), {})
        sizes = {"size_mib": 32} if "size_mib" in model.get("properties", ()) else {}
        return {name: FIELDS[name] for name in model.get("required", ())} | sizes | one_of

    def walk(secret, wanted=lambda name: True, **ids):
        answers = {}
        with server.http_with(secret) as http:
            for path, methods in document["paths"].items():
                for method, route in methods.items():
                    if wanted(name := f"{method.upper()} {path}"):
                        asked = [each for each in route.get("parameters", ()) if each["in"] == "query"]
                        query = {each["name"]: FIELDS[each["name"]] for each in asked if each.get("required")}
                        url = path.format(**known_ids | ids)
                        answers[name] = http.request(method, url, params=query, json=body_of(route))
        return answers

    assert sum(map(len, document["paths"].values())) > 100
    return walk


@pytest.fixture
def walk(shared_server, victim):
    return walker(shared_server, victim.ids)


@pytest.fixture
def walk_api(api):
    """Its ids name nothing, so a request that gets past the check of its key is a 404."""
    ids = {
        "sandbox_id": IdKind.SANDBOX.new(),
        **dict.fromkeys(("session_id", "process_id"), IdKind.SESSION.new()),
        "operation_id": IdKind.OPERATION.new(),
        "snapshot_id": IdKind.SNAPSHOT.new(),
        "build_id": IdKind.BUILD.new(),
        "key_id": str(uuid7()),
        "name": "private",
        "port": "80",
        "pid": "1",
        "context_id": "python",
    }
    return walker(api, ids)


def statuses(answers, but=()):
    return {name: answer.status_code for name, answer in answers.items() if answer.status_code not in but}


def test_no_route_opens_without_a_key(walk_api):
    assert statuses(walk_api(None), but=[401]) == {}
    assert statuses(walk_api("spk_" + "0" * 64), but=[401]) == {EVENTS: 400}
    assert statuses(walk_api("nonsense", lambda name: name != EVENTS), but=[401]) == {}


def test_a_sessions_events_need_its_token(walk):
    assert statuses(walk(None, lambda name: name == EVENTS)) == {EVENTS: 401}


def test_an_attachment_token_opens_no_management_route(walk, victim):
    assert statuses(walk(victim.token, lambda name: name != EVENTS), but=[401]) == {}


def test_a_read_only_key_only_reads(walk, victim):
    answers = walk(victim.key("read-only")["key"], lambda name: name not in WITHOUT_A_KEY)
    opened = statuses(answers, but=[403])
    assert opened.keys() == set(filter(FOR_READERS.fullmatch, answers))
    assert set(opened.values()) == {200, 201}
    assert not [name for name in opened if re.search(r"\b(dpt|prt|spk)_", answers[name].text)]


def test_each_role_stops_where_the_next_begins(walk_api, organization):
    def forbidden(key, pattern):
        answers = walk_api(key["key"], pattern.fullmatch)
        assert len(answers) > 5
        return statuses(answers, but=[403]) == {}

    assert forbidden(organization.key("member"), FOR_ADMINS)
    assert forbidden(organization.admin, FOR_OPERATORS)
    watcher = walk_api(organization.key("read-only", is_operator=True)["key"], FOR_OPERATORS.fullmatch)
    lists = ("nodes", "disks", "pools", "organizations", "cluster-certificates", "cluster-authorities")
    assert statuses(watcher, but=[403]) == {f"GET /v1/{each}": 200 for each in lists}


def test_one_host_lists_no_cluster_certificates(server):
    for each in ("certificates", "authorities"):
        assert server.http.get(f"/v1/cluster-{each}").status_code == 412


def test_another_organizations_key_finds_nothing(walk, victim, tenant):
    def is_one_thing(name):
        return "{" in name and name not in (*WITHOUT_A_KEY, "PUT /v1/secrets/{name}")

    answers = walk(tenant.admin["key"], is_one_thing)
    assert statuses(answers, but=[404]) == dict.fromkeys(filter(FOR_OPERATORS.fullmatch, answers), 403)

    # The rest act on the caller's own. Lists first, since the others put the victim's names in them.
    lists = walk(tenant.admin["key"], lambda name: name.startswith("GET") and "{" not in name)
    telling = [value for name, value in victim.ids.items() if name not in ("port", "pid", "context_id")]
    for name, answer in lists.items():
        own_refusals = name == "GET /v1/audit-events"
        assert own_refusals or not [value for value in (*telling, victim.name) if value in answer.text], name
    assert victim.name not in lists["GET /v1/audit-events"].text
    rest = walk(tenant.admin["key"], lambda name: not is_one_thing(name) and not name.startswith("GET"))
    assert rest["POST /v1/sandboxes:batch_delete"].json()["sandbox_ids"] == []
    assert rest["POST /v1/templates:tag"].status_code == rest["POST /v1/templates:store"].status_code == 400
    for route in ("usage", "usage/sandboxes", "projects", "api-keys", "audit-events"):
        assert tenant.http.get(f"/v1/{route}", params={"organization": victim.name}).status_code == 404
    for route in ("projects", "api-keys"):
        body = {"name": "planted", "organization": victim.name}
        assert tenant.http.post(f"/v1/{route}", json=body).status_code == 404


def test_another_projects_key_finds_nothing(walk, victim):
    neighbour, colleague = victim.key("member", project="private")["key"], victim.key("member")["key"]
    admin = victim.key("admin", project="private")["key"]

    def is_of_a_project(name):
        others = (FOR_ADMINS, FOR_OPERATORS, OF_THE_ORGANIZATION)
        return name not in WITHOUT_A_KEY and not any(each.fullmatch(name) for each in others)

    def is_one_thing(name):
        return is_of_a_project(name) and "{" in name and name != "PUT /v1/secrets/{name}"

    for ids in ({}, {"name": victim.volume_id}):
        answers = walk(neighbour, is_one_thing, **ids)
        assert len(answers) > 50
        assert statuses(answers, but=[404]) == {}
    for key in (colleague, admin):
        read = walk(
            key, lambda name: is_one_thing(name) and FOR_READERS.fullmatch(name), name=victim.volume_id
        )
        assert read
        assert statuses(read, but=[200]) == {}

    def lists_that_tell(key):
        lists = walk(key, lambda name: is_of_a_project(name) and name.startswith("GET") and "{" not in name)
        telling = (victim.ids["sandbox_id"], victim.volume_id)
        return {name[8:] for name, answer in lists.items() if any(each in answer.text for each in telling)}

    every = {"sandboxes", "snapshots", "volumes", "operations", "lifecycle-events", "egress-events"}
    assert lists_that_tell(colleague) == every | {"usage/sandboxes", "sandboxes:find"}
    assert lists_that_tell(admin) == every | {"usage/sandboxes"}  # It finds names in its own project only.
    assert lists_that_tell(neighbour) == set()


def test_another_projects_key_can_name_nothing_in_a_query_or_a_body(shared_server, victim):
    sandbox_id, snapshot_id = victim.ids["sandbox_id"], victim.ids["snapshot_id"]
    secret = {"value": FIELDS["value"], "hosts": FIELDS["hosts"], "sandbox_id": sandbox_id}
    with shared_server.http_with(victim.key("member", project="private")["key"]) as http:
        for route in ("operations", "snapshots", "egress-events", "usage/sandboxes"):
            assert http.get(f"/v1/{route}", params={"sandbox_id": sandbox_id}).json()["data"] == []
        matching = http.post("/v1/sandboxes:batch_delete", json={"metadata": FIELDS["metadata"]})
        assert matching.json()["sandbox_ids"] == []
        for answer in (
            http.post("/v1/sandboxes", json={"snapshot": snapshot_id}),
            http.post("/v1/template-builds", json={"template": "stolen", "sandbox_id": sandbox_id}),
            http.put("/v1/secrets/planted", json=secret),
            http.post("/sandboxes", json={"templateID": snapshot_id}),
        ):
            assert answer.status_code == 404, answer.text
        for volume in ("private", victim.volume_id):
            for answer in (
                http.post(
                    "/v1/sandboxes",
                    json={"template": "base", "volume_mounts": [{"volume": volume, "mount": "/data"}]},
                ),
                http.post(
                    "/sandboxes",
                    json={"templateID": "base", "volumeMounts": [{"name": volume, "path": "/d"}]},
                ),
            ):
                assert (answer.status_code, "there is no volume" in answer.text) == (400, True)


def test_another_projects_key_finds_nothing_through_e2bs_routes(shared_server, victim):
    sandbox, volume, snapshot = (
        each.partition("_")[2]
        for each in (victim.ids["sandbox_id"], victim.volume_id, victim.ids["snapshot_id"])
    )
    neighbour, answers = victim.key("member", project="private"), {}
    with shared_server.http_with(neighbour["key"]) as http:
        for route in (route for router in MANAGEMENT for route in router.routes):
            if re.match(r"(/v2)?/(sandboxes|volumes|secrets)/\{", route.path):
                path = route.path.format(sandbox_id=sandbox, volume_id=volume, named="private")
                required = {"set_timeout": {"timeout": 60}, "update_secret": {"value": FIELDS["value"]}}
                answers[route.name] = http.request(*route.methods, path, json=required.get(route.name, {}))
        answers["alias"] = http.get(f"/templates/aliases/{snapshot}")
        answers["delete_snapshot"] = http.delete(f"/templates/{snapshot}")
        assert len(answers) > 15
        assert statuses(answers, but=[404]) == {}
        for path in ("/v2/sandboxes", "/snapshots", "/volumes", "/secrets"):
            assert (http.get(path).json(), bool(victim.http.get(path).json())) == ([], True), path

    # As a key could get them before projects were apart.
    keyring = Keyring.read(shared_server.installation.keyring_file)

    def opens(key):
        def token(kind, subject):
            return TokenClaims(UUID(subject), UUID(key["id"])).tokens(keyring, kind)[0]

        with shared_server.http_with(token(Credential.VOLUME_TOKEN, volume)) as http:
            inside = http.get("/health", headers={"X-Access-Token": token(Credential.ACCESS_TOKEN, sandbox)})
            return [each.status_code != 401 for each in (inside, http.get(f"/volumecontent/{volume}/file"))]

    assert (opens(neighbour), opens(victim.key("member"))) == ([False, False], [True, True])


def test_each_project_has_its_own_names_and_families(server, tenant):
    tenant.http.post("/v1/projects", json={"name": "web"}).raise_for_status()
    web, once = server.http_with(tenant.key("member", project="web")["key"]), {"Idempotency-Key": "same"}
    volumes, boxes = [], []
    for http in (web, tenant.http):
        volumes.append(http.post("/v1/volumes", json={"name": "data", "size_mib": 16}, headers=once).json())
        boxes.append(box := Box(server, http))
        http.post(f"/sandboxes/{box.id}/snapshots", json={"name": "ready"}).raise_for_status()
    assert volumes[0]["id"] != volumes[1]["id"]
    assert [http.get("/v1/volumes/data").json() for http in (web, tenant.http)] == volumes
    [kept] = web.get("/v1/snapshots").json()["data"]
    copy = Box(server, web, templateID="ready")

    tenant.client.create(snapshot=kept["id"])
    family = web.get(f"/v1/sandboxes/{copy.native_id}/family").json()["data"]
    assert [each["sandbox_id"] for each in family] == [boxes[0].native_id, copy.native_id]

    for box in (boxes[0], copy):
        web.delete(f"/sandboxes/{box.id}").raise_for_status()
    assert "still has volumes" in tenant.http.delete("/v1/projects/web").text
    web.delete("/v1/volumes/data").raise_for_status()
    assert "still has named snapshots" in tenant.http.delete("/v1/projects/web").text


def test_a_read_only_key_gets_no_token_from_e2bs_routes(shared_server, victim):
    volume = victim.http.get("/volumes").json()[0]["volumeID"]
    known = {"sandbox_id": victim.ids["sandbox_id"][4:].replace("-", ""), "volume_id": volume}
    opened = set()
    with shared_server.http_with(victim.key("read-only")["key"]) as http:
        for route in (route for router in MANAGEMENT for route in router.routes):
            path = re.sub(r"\{(\w+)(:path)?\}", lambda name: known.get(name[1], "private"), route.path)
            answer = http.request(*route.methods, path)
            assert not re.search(r"\b(sat|stt|vlt|upt)_", answer.text), path
            if answer.status_code not in (401, 403):
                opened |= route.methods
    assert opened == {"GET"}
    assert "vlt_" in victim.http.get(f"/volumes/{volume}").text
