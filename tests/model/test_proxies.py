from ipaddress import IPv4Address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from space.model.egress.addresses import special_kind
from space.model.egress.decision import ConnectionTarget, decide
from space.model.egress.destinations import Destination
from space.model.egress.policy import Policy, PolicyLimits
from space.model.proxies import NoProxy, Proxies, Proxy

PROXY = Proxy("proxy.example.com", 3128)
PUBLIC = IPv4Address("11.0.0.1")


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("Proxy.example.com:3128", "http://proxy.example.com:3128"),
        (" HTTP://10.0.0.1/\r\n", "http://10.0.0.1:80"),
        ("http://A%5Cme:p%40ss@proxy:80", "http://A%5Cme:p%40ss@proxy:80"),  # pragma: allowlist secret
        ("http://me:p@s/s:#@proxy:8080", "http://me:p%40s%2Fs%3A%23@proxy:8080"),  # pragma: allowlist secret
    ],
)
def test_a_proxy_is_read_as_people_write_it(text, url):
    assert Proxy.parse(text).url == url


@given(st.text(min_size=1), st.text())
def test_any_login_survives_its_url_and_is_not_shown(user, password):
    proxy = Proxy("proxy", 1, (user, password))
    assert Proxy.parse(proxy.url) == proxy
    assert repr(proxy) == "Proxy(host='proxy', port=1)"


@pytest.mark.parametrize(
    ("no_proxy", "is_direct"),
    [
        *(
            (text, True)
            for text in ("*", "a.b.example", "b.example", ".B.example", "*.b.example", "b.example.")
        ),
        *((text, True) for text in ("::1,fd00::/8, x b.example:443", "11.0.0.0/8", "11.0.0.1:443")),
        *(
            (text, False)
            for text in ("", ",", "ample", "x.a.b.example", "b.example:80", "11.0.0.2", "1.2/99")
        ),
    ],
)
def test_no_proxy(no_proxy, is_direct):
    exceptions = NoProxy.parse(no_proxy)
    assert (Proxies(PROXY, PROXY, exceptions).choose("a.b.example", 443, PUBLIC) is None) == is_direct
    assert no_proxy == "*" or NoProxy.parse(str(exceptions)) == exceptions


@given(st.ip_addresses(v=4) | st.ip_addresses(network="10.0.0.0/8") | st.ip_addresses(network="127.0.0.0/8"))
def test_only_public_addresses_are_asked_of_the_proxy(address):
    chosen = Proxies(PROXY, PROXY, trusted=["*"]).choose("a.example", 443, address)
    assert chosen == (None if special_kind(address) else PROXY)


@pytest.mark.parametrize("name", ["wiki", "a.internal", "a.localhost", "a.b.svc.cluster.local"])
def test_a_private_name_is_asked_of_the_proxy_only_if_it_is_listed(name):
    assert Proxies(PROXY, trusted=["*"]).choose(name, 443, None) is None
    assert Proxies(PROXY, trusted=[Destination(domain=name)]).choose(name, 443, None) == PROXY


@pytest.mark.parametrize(
    ("egress", "is_allowed"),
    [
        ({"deny": ["11.0.0.0/8"]}, False),
        ({"deny": ["0.0.0.0/0"]}, False),
        ({"deny": ["0.0.0.0/0"], "allow_wins": True}, True),
        ({"deny": ["11.0.0.0/8:22", "10.0.0.0/8", "::/0", "b.example"]}, True),
    ],
)
def test_a_name_with_no_known_address_is_denied_if_an_address_rule_could_deny_it(egress, is_allowed):
    policy = Policy.model_validate({"egress": {"allow": ["a.example"], **egress}})
    assert (
        decide(policy, PolicyLimits(), ConnectionTarget("a.example", 443, is_left_to_proxy=True)).is_allowed
        == is_allowed
    )
