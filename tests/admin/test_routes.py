"""Every route of the OpenAPI document, with each wrong credential. The lists here are written out, so that
opening a new route to anyone takes a change to this file."""

import re

import pytest

from space.api.e2b.app import MANAGEMENT
from tests.harness.http import new_command
from tests.harness.tenants import tenant_of

EVENTS = "GET /v1/sessions/{session_id}/events"
WITHOUT_A_KEY = {"POST /v1/sign-in", EVENTS}
FOR_READERS = re.compile(
    r"""GET\ /v1/(
        whoami | usage(/sandboxes)? | environments | secrets | egress-(events|profiles) | lifecycle-events
        | (snapshots|templates|volumes)(/\{\w+\})? | template-builds(/\{\w+\}(/logs)?)?
        | operations(/\{\w+\}(/events)?)?
        | sandboxes(/\{\w+\}(
            /(snapshots|sessions)(/\{\w+\})? | /(lifecycle-events|ports|stats|family)
            | /network-policy(/suggestion)?
        )?)?
    ) | POST\ /v1/(sign-in-links|sign-out)""",
    re.VERBOSE,
)
FOR_ADMINS = re.compile(r"\w+ /v1/(projects|api-keys|audit-events).*")
FOR_OPERATORS = re.compile(r"\w+ /v1/(nodes|pools|organizations|garbage|egress-profiles/).*")

# A value for every field that some route requires, so that a request gets as far as its resource.
FIELDS = {
    "snapshot_name": "kept",
    "timeout": "1h",
    "command": ["true"],
    "signal": 15,
    "code": "1",
    **dict.fromkeys(("path", "old_path", "new_path"), "/tmp"),
    "length": 1,
    "data_base64": "",
    "entries": [{"path": "/tmp/x", "data_base64": ""}],
    "port": 80,
    "count": 1,
    "metadata": {"owner": "victim"},
    "template": "private",
    "to": "stolen",
    "digest": "sha256:" + "0" * 64,
    "bucket": "s3://bucket",
    "name": "private",
    "value": "long enough",
    "size": 0,
    "allow": [],
}
ONE_OF = {"UpdateSandbox": {"metadata": {}}}


@pytest.fixture(scope="module")
def victim(shared_server):
    """With one of everything."""
    with tenant_of(shared_server) as tenant:
        sandbox = tenant.client.create(metadata=FIELDS["metadata"], network_policy={"egress": {}})
        command = new_command(tenant, sandbox, "sleep 600")
        tenant.client.volumes.create("private", size_mib=16)
        tenant.client.templates.tag("base", "private")
        tenant.client.set_secret("private", FIELDS["value"])
        tenant.http.post("/v1/projects", json={"name": "private"}).raise_for_status()
        build = {"template": "private", "dockerfile": "FROM base"}
        checkpoint = tenant.http.post(f"/v1/sandboxes/{sandbox.id}:checkpoint", json={"name": "kept"}).json()
        tenant.token = command["attach"]["token"]
        tenant.ids = {
            "sandbox_id": sandbox.id,
            **dict.fromkeys(("session_id", "process_id"), command["session_id"]),
            **{name: checkpoint[name] for name in ("operation_id", "snapshot_id")},
            "build_id": tenant.http.post("/v1/template-builds", json=build).json()["id"],
            "key_id": tenant.admin["id"],
            "name": "private",
            "port": "80",
            "context_id": "python",
        }
        assert "completed" in tenant.http.get(f"/v1/template-builds/{tenant.ids['build_id']}/logs").text
        yield tenant
        assert sandbox.info().state == "running"


@pytest.fixture
def walk(shared_server, victim):
    document = shared_server.http.get("/openapi.json").json()

    def body_of(route):
        schema = route.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema")
        if not schema:
            return None
        model = document["components"]["schemas"].get(schema.get("$ref", "").rpartition("/")[2], {})
        one_of = ONE_OF.get(model.get("title"), {})
        sizes = {"size_mib": 32} if "size_mib" in model.get("properties", ()) else {}
        return {name: FIELDS[name] for name in model.get("required", ())} | sizes | one_of

    def walk(secret, wanted=lambda name: True):
        answers = {}
        with shared_server.http_with(secret) as http:
            for path, methods in document["paths"].items():
                for method, route in methods.items():
                    if wanted(name := f"{method.upper()} {path}"):
                        asked = [each for each in route.get("parameters", ()) if each["in"] == "query"]
                        query = {each["name"]: FIELDS[each["name"]] for each in asked if each.get("required")}
                        url = path.format(**victim.ids)
                        answers[name] = http.request(method, url, params=query, json=body_of(route))
        return answers

    assert sum(map(len, document["paths"].values())) > 100
    return walk


def statuses(answers, but=()):
    return {name: answer.status_code for name, answer in answers.items() if answer.status_code not in but}


def test_no_route_opens_without_a_key(walk):
    assert statuses(walk(None), but=[401]) == {}
    assert statuses(walk("spk_" + "0" * 64), but=[401]) == {EVENTS: 400}
    assert statuses(walk("nonsense", lambda name: name != EVENTS), but=[401]) == {}


def test_an_attachment_token_opens_no_management_route(walk, victim):
    assert statuses(walk(victim.token, lambda name: name != EVENTS), but=[401]) == {}


def test_a_read_only_key_only_reads(walk, victim):
    answers = walk(victim.key("read-only")["key"], lambda name: name not in WITHOUT_A_KEY)
    opened = statuses(answers, but=[403])
    assert opened.keys() == set(filter(FOR_READERS.fullmatch, answers))
    assert set(opened.values()) == {200, 201}
    assert not [name for name in opened if re.search(r"\b(dpt|prt|spk)_", answers[name].text)]


def test_each_role_stops_where_the_next_begins(walk, victim):
    def forbidden(key, pattern):
        answers = walk(key["key"], pattern.fullmatch)
        assert len(answers) > 5
        return statuses(answers, but=[403]) == {}

    assert forbidden(victim.key("member"), FOR_ADMINS)
    assert forbidden(victim.admin, FOR_OPERATORS)
    watcher = walk(victim.key("read-only", is_operator=True)["key"], FOR_OPERATORS.fullmatch)
    assert statuses(watcher, but=[403]) == {
        f"GET /v1/{each}": 200 for each in ("nodes", "pools", "organizations")
    }


def test_another_organizations_key_finds_nothing(walk, victim, tenant):
    def is_one_thing(name):
        return "{" in name and name not in (*WITHOUT_A_KEY, "PUT /v1/secrets/{name}")

    answers = walk(tenant.admin["key"], is_one_thing)
    assert statuses(answers, but=[404]) == dict.fromkeys(filter(FOR_OPERATORS.fullmatch, answers), 403)

    # The rest act on the caller's own. Lists first, since the others put the victim's names in them.
    lists = walk(tenant.admin["key"], lambda name: name.startswith("GET") and "{" not in name)
    telling = [value for name, value in victim.ids.items() if name not in ("port", "context_id")]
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
