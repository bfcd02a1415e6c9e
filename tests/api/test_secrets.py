"""Who may store and bind a secret. tests/gateway/test_secrets.py tests where one is sent."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from space import Client, Conflict, Forbidden, InvalidRequest, NotFound
from space.model import limits

SECRET = "s3cret/Token+0123456789"
HOSTS = ["allowed.test:443,8443", "other.test", "impostor.test"]


def test_headers_that_a_member_chose_do_not_pass_to_anothers_value(api, organization):
    with Client(api.url, organization.key("member")["key"]) as member:
        admin = organization.client
        admin.set_secret("token", SECRET, hosts=HOSTS, headers="X-Own")
        assert member.set_secret("token", "a rotated value").headers == ["x-own"]
        assert member.set_secret("token", "a stand-in", headers="x-kept").headers == ["x-kept"]
        with pytest.raises(Conflict):
            admin.set_secret("token", SECRET)
        assert admin.set_secret("token", SECRET, hosts=HOSTS).headers == []
        member.set_secret("token", "a stand-in", headers="x-kept")
        assert admin.bind_secret("token", HOSTS).headers == []
        for wrong in ("Host", "two words"):
            with pytest.raises(InvalidRequest, match="headers"):
                admin.set_secret("token", SECRET, headers=wrong)


def test_nor_do_query_parameters(api, organization):
    with Client(api.url, organization.key("member")["key"]) as member:
        admin = organization.client
        admin.set_secret("token", SECRET, hosts=HOSTS, query_parameters="apiKey")
        assert member.set_secret("token", "a rotated value").query_parameters == ["apiKey"]
        assert member.set_secret("token", "a stand-in", query_parameters="q").query_parameters == ["q"]
        assert admin.set_secret("token", SECRET, hosts=HOSTS).query_parameters == []
        member.set_secret("token", "a stand-in", query_parameters="q")
        assert admin.bind_secret("token", HOSTS).query_parameters == []
        with pytest.raises(InvalidRequest, match="query_parameters"):
            admin.set_secret("token", SECRET, query_parameters="a=b")


def test_a_member_can_choose_hosts_only_for_a_value_that_it_gives(api, organization):
    with Client(api.url, organization.key("member")["key"]) as member:
        admin = organization.client
        admin.set_secret("token", SECRET, hosts=" Allowed.Test. ")
        with pytest.raises(Forbidden):
            member.bind_secret("token", "other.test")
        assert member.set_secret("token", "a rotated value").hosts == ["allowed.test"]

        member.set_secret("token", "a stand-in", hosts="other.test")
        assert member.set_secret("token", "another stand-in").hosts == ["other.test"]
        with pytest.raises(Conflict, match="another key chose the hosts"):
            admin.set_secret("token", SECRET)
        assert admin.set_secret("token", SECRET, hosts="allowed.test").hosts == ["allowed.test"]

        admin.set_secret("shared", SECRET, hosts=HOSTS, scope="organization")
        with pytest.raises(Forbidden):
            member.set_secret("shared", "its own value", scope="organization")
        with pytest.raises(Forbidden):
            member.delete_secret("shared", scope="organization")


@pytest.mark.parametrize("hosts", [None, [], "*", "192.0.2.1", "https://allowed.test/", ["a.test"] * 257])
def test_a_secret_needs_hosts(organization, hosts):
    with pytest.raises(InvalidRequest) as refused:
        organization.client.set_secret("token", SECRET, hosts=hosts)
    assert (refused.value.details["field"], organization.client.secrets()) == ("hosts", [])


@pytest.mark.parametrize("value", ["short", "two\nlines of it", "é" * 20, "x" * 9000])
def test_a_value_that_cannot_be_a_header_is_refused_unquoted(organization, value):
    with pytest.raises(InvalidRequest) as refused:
        organization.client.set_secret("token", value, hosts=HOSTS)
    assert (refused.value.details["field"], value[:5] in refused.value.message) == ("value", False)


def reason_of(attempt):
    try:
        attempt()
    except Conflict as conflict:
        return conflict.details["reason"]
    return None


def test_a_secret_is_replaced_or_reinstated_only_if_the_request_allows_it(organization):
    client = organization.client

    def store(**options):
        return reason_of(lambda: client.set_secret("token", SECRET, hosts=HOSTS, **options))

    with ThreadPoolExecutor() as pool:
        raced = pool.map(lambda _: store(replace=False, reinstate=False), range(4))
    assert sorted(raced, key=str) == [None, "exists", "exists", "exists"]
    before = client.secrets()
    assert (store(replace=False, rate_limit_per_minute=1), client.secrets()) == ("exists", before)

    client.delete_secret("token")
    assert (store(reinstate=False), client.secrets()) == ("revoked", [])
    assert store(reinstate=False, replace=False, scope="organization") is None
    with pytest.warns(RuntimeWarning, match="was revoked on .* live again"):
        assert store(replace=False) is None
    assert store(reinstate=False) is None  # It is live again, so this is a rotation.


def test_only_a_revocation_that_is_undone_unasked_is_warned_of(organization):
    def warning(**fields):
        body = {"value": SECRET, "hosts": HOSTS, **fields}
        return organization.http.put("/v1/secrets/token", json=body).json()["warning"]

    assert (warning(), warning()) == (None, None)
    organization.client.delete_secret("token")
    assert ("was revoked" in warning(), warning()) == (True, None)
    organization.client.delete_secret("token")
    assert warning(reinstate=True) is None


def test_the_oldest_revocations_are_forgotten(api, organization):
    client = organization.client
    for name in ("oldest", "newest"):
        client.set_secret(name, SECRET, hosts=HOSTS)
    client.delete_secret("oldest")
    fill = """
        INSERT INTO secret_revocations (organization_id, name)
        SELECT organization_id, 'filler-' || n FROM secrets, generate_series(2, $1) AS n WHERE name = 'newest'
    """
    api.sql(fill, limits.MAX_SECRET_REVOCATIONS)
    client.delete_secret("newest")
    client.set_secret("oldest", SECRET, hosts=HOSTS, reinstate=False)
    with pytest.raises(Conflict, match="was revoked on"):
        client.set_secret("newest", SECRET, hosts=HOSTS, reinstate=False)


def test_a_limit_changes_without_the_value_and_a_member_loosens_only_its_own(api, organization):
    with Client(api.url, organization.key("member")["key"]) as member:
        admin = organization.client
        admin.set_secret("token", SECRET, hosts=HOSTS, headers="X-Own")
        assert member.limit_secret("token", 10).rate_limit_per_minute == 10
        assert member.limit_secret("token", 5).rate_limit_per_minute == 5
        for looser in (6, 0, None):
            with pytest.raises(Forbidden, match="raising or removing"):
                member.limit_secret("token", looser)
        unlimited = admin.limit_secret("token", None)
        assert (unlimited.rate_limit_per_minute, unlimited.headers) == (None, ["x-own"])

        member.set_secret("own", SECRET, hosts=HOSTS, rate_limit_per_minute=1)
        assert member.limit_secret("own", 0).rate_limit_per_minute is None
        with pytest.raises(InvalidRequest, match="rate_limit_per_minute"):
            member.limit_secret("own", -1)
        member.delete_secret("own")
        with pytest.raises(NotFound):
            member.limit_secret("own", 1)
