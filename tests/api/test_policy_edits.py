"""Changes to single rules of a policy, and allow rules that a deny rule overrules."""

from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from space import policy
from space.model import limits
from space.model.egress.decision import ConnectionTarget, decide
from space.model.egress.edits import PolicyEdit, overruled_warning
from space.model.egress.policy import Policy, PolicyLimits
from space.model.errors import Conflict, InvalidRequest

PORTS = ("", ":22", ":80", ":443", ":80,443")
HOSTS = ("a.test", "x.a.test", "y.x.a.test", "xa.test", "11.22.0.1", "11.23.0.1")
GROUPS = ("*.a.test", "*.x.a.test", "11.22.0.0/24", "11.0.0.0/8", "2001:db8::/32")
DENY_LISTS = st.lists(
    st.sampled_from(
        [host + port for host in (*HOSTS, *GROUPS) for port in PORTS if "::" not in host or not port]
    ),
    max_size=3,
)


def made(**egress):
    return Policy.model_validate({"egress": egress})


def allowed_ports(of, host):
    address = ip_address(host) if host[0].isdigit() else None
    targets = [ConnectionTarget(None if address else host, port, address) for port in (22, 80, 443, 9000)]
    return {target.port for target in targets if decide(of, PolicyLimits(), target).is_allowed}


@given(st.sampled_from(HOSTS), st.sampled_from(PORTS), DENY_LISTS)
def test_an_edit_is_refused_just_when_the_gateway_would_deny_some_of_it(host, port, deny):
    wanted = allowed_ports(made(allow=[host + port]), host)
    try:
        edited = PolicyEdit(add_allow=[host + port]).apply(made(deny=deny))
    except Conflict as error:
        assert allowed_ports(made(allow=[host + port], deny=deny), host) < wanted
        edit = PolicyEdit(add_allow=[host + port], remove_deny=error.details["rules"].split())
        edited = edit.apply(made(deny=deny))
    assert allowed_ports(edited, host) == wanted


@given(st.sampled_from(HOSTS), st.sampled_from(PORTS), DENY_LISTS)
def test_a_warning_comes_just_when_one_rule_denies_all_of_an_allow_rule(host, port, deny):
    is_useless = any(not allowed_ports(made(allow=[host + port], deny=[rule]), host) for rule in deny)
    assert bool(overruled_warning(made(allow=[host + port], deny=deny))) == is_useless
    assert not overruled_warning(made(allow=[host + port], deny=deny, allow_wins=True))


@pytest.mark.parametrize(
    ("allow", "deny", "is_overruled"),
    [
        ("*.a.test", "x.a.test", False),
        ("*.a.test", "*.x.a.test", False),
        ("*.a.test", "*.a.test", True),
        ("*.x.a.test", "*.a.test", True),
        ("11.0.0.0/8", "11.22.0.0/24", False),
        ("11.22.0.0/24", "11.0.0.0/8", True),
        ("[2001:db8::1]:443", "2001:db8::/32", True),
    ],
)
def test_an_exception_to_a_wide_rule_does_not_overrule_it(allow, deny, is_overruled):
    assert bool(overruled_warning(made(allow=[allow], deny=[deny]))) == is_overruled
    try:
        PolicyEdit(add_allow=[allow]).apply(made(deny=[deny]))
    except Conflict:
        assert is_overruled
    else:
        assert not is_overruled


def test_where_allow_wins_it_is_a_deny_rule_that_can_be_overruled():
    winning = made(allow=["*.a.test"], deny=["b.test"], allow_wins=True)
    assert len(PolicyEdit(add_allow=["b.test"]).apply(winning).egress.allow) == 2
    with pytest.raises(Conflict, match=r"x.a.test would stay allowed by the rule \*.a.test"):
        PolicyEdit(add_deny=["x.a.test"]).apply(winning)


def test_an_edit_cannot_pass_the_limit_on_a_list():
    full = made(allow=[f"h{number}.test" for number in range(limits.MAX_DESTINATIONS)])
    assert PolicyEdit(add_allow=["H1.test."]).apply(full).model_dump() == full.model_dump()
    with pytest.raises(InvalidRequest, match="at most 1024 rules"):
        PolicyEdit(add_allow=["more.test"]).apply(full)


def test_the_api_edits_single_rules_and_warns_of_a_useless_one(server):
    useless = policy(["x.a.test"], deny=["*.a.test"])
    with pytest.warns(RuntimeWarning, match=r"x.a.test stays denied by the rule \*.a.test"):
        sandbox = server.client.create(network_policy=useless)
    with sandbox:
        with pytest.warns(RuntimeWarning, match="stays denied"):
            sandbox.set_network_policy(useless)

        def edit(**body):
            return server.http.patch(f"/v1/sandboxes/{sandbox.id}/network-policy", json=body)

        before = sandbox.network_policy()
        refused = edit(add_allow=["b.test", "Y.a.test"])
        assert (refused.status_code, "y.a.test would stay denied" in refused.text) == (409, True)
        assert edit(add_allow=["10.0.0.1"]).status_code == 403
        assert edit(add_alow=["b.test"]).status_code == edit(add_allow=["https://b.test/"]).status_code == 400
        assert sandbox.network_policy() == before

        edit(add_allow=["y.a.test"], add_deny=["c.test"], remove_deny=["*.a.test"]).raise_for_status()
        egress = sandbox.network_policy()["egress"]
        assert egress["allow"] == [{"domain": "x.a.test"}, {"domain": "y.a.test"}]
        assert egress["deny"] == [{"domain": "c.test"}]
