"""Who may store and bind a secret. tests/gateway/test_secrets.py tests where one is sent."""

import pytest

from space import Client, Conflict, Forbidden, InvalidRequest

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
