import posixpath
from ipaddress import IPv4Address, ip_address, ip_network
from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from space import credential, policy
from space.cli.policies import policy_from
from space.model.egress.credentials import Endpoint
from space.model.egress.decision import ConnectionTarget, decide, decide_ssh
from space.model.egress.destinations import Destination
from space.model.egress.names import normal_name, split_authority
from space.model.egress.policy import Policy, PolicyLimits
from space.model.errors import SpaceError

PUBLIC = IPv4Address("11.22.0.10")
SPECIAL = [
    "127.0.0.1",
    "0.0.0.0",
    "169.254.169.254",
    "168.63.129.16",
    "100.100.100.200",
    "192.0.0.2",
    "10.1.2.3",
    "172.31.255.255",
    "192.168.0.1",
    "100.64.0.1",
    "198.18.0.1",
    "203.0.113.1",
    "224.0.0.1",
    "255.255.255.255",
    "::1",
    "::",
    "::ffff:127.0.0.1",
    "::ffff:a9fe:a9fe",
    "::10.0.0.1",
    "64:ff9b::a00:1",
    "2002:a00:1::",
    "2001::1",
    "fe80::1",
    "fd00:ec2::254",
    "ff02::1",
]

names = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map(
    lambda labels: ".".join([*labels, "test"])
)
hosts = (
    names
    | names.map("*.{}".format)
    | st.sampled_from(["11.22.0.10", "11.22.0.0/24", "0.0.0.0/0", "::/0", "10.0.0.0/8"])
)
entries = (
    st.builds(
        "{}{}".format, hosts.filter(lambda host: ":" not in host), st.sampled_from(["", ":443", ":22,80"])
    )
    | hosts
)
lists = st.lists(entries, max_size=4)
goals = st.builds(
    ConnectionTarget,
    st.none() | names,
    st.sampled_from([None, 22, 80, 443]),
    st.sampled_from([PUBLIC, IPv4Address("11.23.0.1"), IPv4Address("10.0.0.1")]),
    st.booleans(),
)


def made(allow=(), **rules):
    return Policy.model_validate(policy(allow, **rules))


def is_allowed(allow, target, deny=(), **policy_limits):
    return decide(made(allow, deny=deny), PolicyLimits(**policy_limits), target).is_allowed


@pytest.mark.parametrize("address", SPECIAL)
@given(lists)
def test_no_policy_opens_a_special_address(address, allow):
    decision = decide(
        made(["*", "a.test", address, *allow]),
        PolicyLimits(),
        ConnectionTarget("a.test", 443, ip_address(address)),
    )
    assert (decision.is_allowed, decision.code) == (False, "platform")


@pytest.mark.parametrize("address", ["11.22.0.10", "::ffff:11.22.0.10", "2a00::1", "172.32.0.1"])
def test_a_public_address_can_be_allowed(address):
    assert is_allowed(["*"], ConnectionTarget(None, 443, ip_address(address)))
    assert not is_allowed(["*"], ConnectionTarget(None, 443, ip_address(address), is_this_host=True))
    assert not is_allowed([], ConnectionTarget(None, 443, ip_address(address)))


@pytest.mark.parametrize(
    ("opened", "address", "expected"),
    [
        ("10.0.0.0/8", "10.0.0.1", True),
        ("10.0.0.0/8", "::ffff:10.0.0.1", True),
        ("10.0.0.0/8", "192.168.0.1", False),
        ("0.0.0.0/0", "169.254.169.254", False),
        ("0.0.0.0/0", "127.0.0.1", False),
        ("0.0.0.0/0", "0.0.0.0", False),
        ("127.0.0.1/32", "127.0.0.1", True),
    ],
)
def test_what_the_operator_opens(opened, address, expected):
    policy_limits, address = {"opened": [ip_network(opened)]}, ip_address(address)
    assert is_allowed(["a.test"], ConnectionTarget("a.test", 443, address), **policy_limits) == expected
    assert not is_allowed(["*", "0.0.0.0/0"], ConnectionTarget("a.test", 443, address), **policy_limits)
    assert not is_allowed(
        ["a.test"], ConnectionTarget("a.test", 443, address, is_space=True), **policy_limits
    )


@pytest.mark.parametrize(
    ("rule", "name", "port", "expected"),
    [
        ("a.test", "a.test", 443, True),
        ("a.test", "a.test", 22, False),
        ("a.test", "b.a.test", 443, False),
        ("a.test:22", "a.test", 22, True),
        ("a.test:22", "a.test", 443, False),
        ("*.a.test", "c.b.a.test", 80, True),
        ("*.a.test", "a.test", 80, False),
        ("*.a.test", "ba.test", 80, False),
    ],
)
def test_names_and_ports(rule, name, port, expected):
    assert is_allowed([rule], ConnectionTarget(name, port, PUBLIC)) == expected
    assert not is_allowed([rule], ConnectionTarget(name, port, PUBLIC, is_resolved=False))


@given(lists, lists, entries, goals)
def test_a_deny_never_opens_and_an_allow_never_shuts(allow, deny, entry, target):
    before = is_allowed(allow, target, deny)
    assert is_allowed(allow, target, [*deny, entry]) <= before <= is_allowed([*allow, entry], target, deny)
    assert is_allowed(allow[::-1], target, deny[::-1]) == before


@given(lists, goals.filter(lambda target: target.name))
def test_a_denied_name_is_always_denied(allow, target):
    assert not is_allowed(["*", *allow], target, [target.name])


@given(lists, lists, goals)
def test_nothing_exceeds_the_ceiling(allow, ceiling, target):
    capped = is_allowed(
        ["*", *allow], target, ceiling=[Destination.model_validate(entry) for entry in ceiling]
    )
    assert capped == is_allowed(ceiling, target)


@given(entries, entries, goals)
def test_an_entry_covers_another_only_if_it_allows_all_that_does(wide, narrow, target):
    if Destination.model_validate(wide).covers(Destination.model_validate(narrow)):
        assert is_allowed([narrow], target) <= is_allowed([wide], target)


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        (" Example.COM. ", {"domain": "example.com"}),
        ("BÜCHER。example", {"domain": "xn--bcher-kva.example"}),
        ("*.Example.com:22,80", {"wildcard_domain": "*.example.com", "ports": [22, 80]}),
        ("::ffff:11.22.0.10", {"ip": "11.22.0.10"}),
        ("[2a00::1]:22", {"ip": "2a00::1", "ports": [22]}),
        ("11.22.0.10/24", {"cidr": "11.22.0.0/24"}),
        ({"cidr": "::ffff:11.22.0.0/120"}, {"cidr": "11.22.0.0/24"}),
    ],
)
def test_destinations_have_one_spelling(typed, stored):
    assert Destination.model_validate(typed).model_dump() == stored


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("https://me:hunter2@example.com:8443/a?b", "write 'example.com:8443'"),
        ("example.com/simple", "write 'example.com'"),
        ({"domain": "*.example.com"}, "wildcard_domain"),
        ("*", "default_action"),
        ("a.*.com", "wildcard"),
        ("0x7f.1", "not a host name"),
        ("2130706433", "not an IP address"),
        ("example.com:0", "greater than or equal to 1"),
        ({"domain": "a.test", "ip": "11.22.0.10"}, "exactly one"),
        ({"domain": "a.test", "port": 1}, "Extra inputs"),
    ],
)
def test_a_mistaken_destination_says_what_to_write(typed, words):
    with pytest.raises(ValidationError) as refused:
        Destination.model_validate(typed)
    assert words in refused.value.errors()[0]["msg"]
    assert "hunter2" not in refused.value.errors()[0]["msg"]


@given(st.text(max_size=30) | st.text("aA0.-_*:/[]@x%,fß。", max_size=12) | entries)
def test_any_text_is_refused_or_reads_back_the_same(text):
    try:
        destination = Destination.model_validate(text)
    except ValidationError:
        return
    for again in (str(destination), destination.model_dump()):
        assert Destination.model_validate(again).model_dump() == destination.model_dump()


@given(st.text("aA0.-:@/ \t\\%#", max_size=12))
def test_an_authority_is_refused_or_holds_nothing_but_its_host_and_port(text):
    try:
        host, port = split_authority(text)
    except ValueError:
        return
    assert text.lower().partition(":")[0].removesuffix(".") == host
    assert (port is None) == (":" not in text)
    assert host[-1].isdigit() or normal_name(host) == host


@given(
    st.lists(
        st.sampled_from(
            ["v1", "v10", "..", ".", "", "%2e%2e", "a", "a%20b", "a%2Fb", "..%2f", "..;", "a\\..", "?"]
        ),
        max_size=5,
    )
)
def test_a_path_prefix_matches_only_what_no_server_could_read_as_outside_it(segments):
    target = "/" + "/".join(segments)
    path = target.partition("?")[0]
    if Endpoint(exact_host="a.test", path_prefix="/v1/").has_path(target):
        assert f"{posixpath.normpath(unquote(path).replace(';', '').replace(chr(92), '/'))}/".startswith(
            "/v1/"
        )
    else:
        assert segments[:1] != ["v1"] or not set(segments) <= {"v1", "v10", "a", "a%20b", "a%2Fb"}


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (policy(profiles=["absent"]), "no egress profile absent"),
        (policy(["169.254.169.254"]), "metadata address"),
        (policy(credentials=[credential("s", "a.test", port=80)]), "only over intercepted TLS"),
        (
            policy(credentials=[credential("s", "a.test")]) | {"tls_interception": "off"},
            "only over intercepted TLS",
        ),
        (policy(credentials=[credential("s", "a.test")]) | {"egress": {}}, "add a.test to egress.allow"),
    ],
)
def test_a_policy_that_would_not_do_what_it_says_is_refused(document, words):
    with pytest.raises(SpaceError, match=words):
        PolicyLimits(permits_exemptions=True).admit(Policy.model_validate(document))


def test_an_exemption_lapses_when_the_operator_withdraws_leave():
    stored = Policy.model_validate(policy(["a.test"]) | {"tls_interception": "off"})
    assert [
        PolicyLimits(permits_exemptions=leave).effective(stored).is_exempt("a.test", 443)
        for leave in (True, False)
    ] == [True, False]


@given(lists, lists, st.none() | lists, goals)
def test_where_allow_wins_it_beats_the_deny_list_and_nothing_else(allow, deny, ceiling, target):
    policy_limits = PolicyLimits(ceiling and [Destination.model_validate(entry) for entry in ceiling])
    winning = Policy.model_validate({"egress": {"allow": allow, "deny": deny, "allow_wins": True}})
    assert (
        decide(winning, policy_limits, target).is_allowed
        == decide(made(allow), policy_limits, target).is_allowed
    )


def test_a_profiles_name_has_a_longest_length():
    assert Policy.model_validate({"egress": {"profiles": ["é" * 128]}}).egress.profiles == ["é" * 128]
    with pytest.raises(ValidationError, match="at most 128 characters"):
        Policy.model_validate({"egress": {"profiles": ["a" * 129]}})


@pytest.mark.parametrize(
    ("allow", "ceiling", "refusal"),
    [
        (["a.test:443"], None, None),
        (["a.test", "*.test:22,443"], ["a.test:443"], None),
        ([str(PUBLIC)], None, None),
        (["*"], None, None),
        (["a.test"], None, "the allow list needs a.test:443"),
        (["a.test:443"], ["a.test"], "the operator's egress ceiling needs a.test:443"),
        (["a.test:22"], None, "not in the sandbox's egress policy"),
    ],
)
def test_ssh_on_port_443_needs_more_than_a_bare_name(allow, ceiling, refusal):
    policy_limits = PolicyLimits(ceiling and list(map(Destination.model_validate, ceiling)))
    decision = decide_ssh(made(allow), policy_limits, ConnectionTarget("a.test", 443, PUBLIC))
    assert decision.is_allowed == (refusal is None)
    assert (refusal or "allowed by") in decision.reason


@pytest.mark.parametrize("text", ["s@a.test/v1?key", "s@https://a.test:443/v1?key="])
def test_a_rule_for_the_query_string_names_its_secret_and_its_host(text):
    parsed = Policy.model_validate(policy_from(None, None, None, [text], None))
    assert parsed == made(credentials=[credential("s", "a.test", path_prefix="/v1", query_parameter="key")])
    assert (parsed.secret_names, parsed.hosts_of("s"), parsed.headers_of("s")) == ({"s"}, ["a.test"], [])


def test_a_rule_needs_one_clear_place_for_its_secret():
    with pytest.raises(ValidationError, match="give credential_header_bindings or"):
        made(credentials=[{"destination": {"exact_host": "a.test"}}])
    with pytest.raises(ValidationError, match="parameter_name"):
        made(credentials=[credential("s", "a.test", query_parameter="a&b")])
    with pytest.raises(SpaceError, match="cannot go with header"):
        credential("s", "a.test", query_parameter="key", header="X-Api-Key")
