"""Searching the audit log. test_keys.py tests what is recorded."""

import json
from urllib.parse import quote

import pytest

from space.model.tenancy import MAX_AUDIT_SEARCH_BYTES, MAX_SEARCHED_AUDIT_EVENTS
from tests.harness.http import refusal


@pytest.fixture
def reader(api, organization):
    """A key that has been forbidden once, in a log that has entries of each outcome."""
    key = organization.key("read-only", name="reader")
    for name in ("a_b", "axb", "axb"):
        organization.http.post("/v1/volumes", json={"name": name})
    with api.http_with(key["key"]) as http:
        http.delete(f"/v1/templates/{quote('100%')}")
    organization.http.delete(f"/v1/volumes/{organization.client.volumes.get('axb').id}")
    return key


def entries(organization, **query):
    return organization.http.get("/v1/audit-events", params=query).raise_for_status().json()["data"]


def test_each_filter_narrows_the_log(organization, reader):
    def found(**query):
        return [(each["subject"], each["status"]) for each in entries(organization, **query)]

    assert found(search="VOLUME  axb") == [("axb", 200), ("axb", 409), ("axb", 201)]
    assert found(search="axb", outcome="succeeded") == [("axb", 200), ("axb", 201)]
    assert found(outcome="failed") == [("axb", 409)]
    assert found(outcome="forbidden") == found(key_id=reader["id"]) == found(search="%") == [(None, 403)]
    assert found(search="volume a_b") == [("a_b", 201)]
    assert found(search="\\") == found(search="' OR true --") == []

    whole = entries(organization)
    assert entries(organization, since=whole[2]["at"]) == whole[:3]
    assert entries(organization, until=whole[2]["at"]) == whole[3:]
    assert entries(organization, since="1970-01-01", until="9998-12-31") == whole


def test_a_filter_finds_nothing_of_another_organization(api, organization):
    api.http.delete("/v1/volumes/the-operators-own")
    assert len(entries(api, search="the-operators-own")) == 1
    assert entries(organization, search="the-operators-own") == []


@pytest.mark.parametrize(
    ("query", "field"),
    [
        ({"search": "x" * (MAX_AUDIT_SEARCH_BYTES + 1)}, "search"),
        ({"search": "\0"}, "search"),
        ({"key_id": "reader"}, "key_id"),
        ({"outcome": "fine"}, "outcome"),
        ({"since": "0001-01-01"}, "since"),
        ({"since": "2030-01-02", "until": "2030-01-01"}, "since"),
        ({"keyId": "x"}, "keyId"),
    ],
)
def test_a_bad_filter_is_refused(api, query, field):
    assert refusal(api.http.get("/v1/audit-events", params=query)) == (400, "invalid_request", field)


def test_a_search_of_a_long_log_stops_and_its_cursor_goes_on(api, organization, reader):
    [newest] = entries(organization, limit=1)
    # The last entry that the first request looks at, and the first that it does not, both match.
    copies = """
        INSERT INTO audit_events
        SELECT ('7fffffff-0000-7000-8000-' || lpad(n::text, 12, '0'))::uuid, organization_id, at,
            event || jsonb_build_object('subject', CASE WHEN n < 3 THEN 'rare-' || n END)
        FROM audit_events, generate_series(1, $2::integer + 1) AS n WHERE id = $1
    """
    api.sql(copies, newest["id"], MAX_SEARCHED_AUDIT_EVENTS)
    try:
        page = organization.http.get("/v1/audit-events", params={"outcome": "forbidden"}).json()
        assert (page["data"], bool(page["next_cursor"])) == ([], True)
        listed = api.cli("admin", "audit", "--org", organization.name, "--search", "rare-", "--json")
        assert [each["subject"] for each in json.loads(listed.stdout)] == ["rare-2", "rare-1"]
    finally:
        api.sql("DELETE FROM audit_events WHERE id >= '7fffffff-0000-7000-8000-000000000000'")
