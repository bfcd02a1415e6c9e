"""Inputs that once broke a target."""

import pytest

from tests.fuzz.targets import TARGETS

_OFFER = b"POST / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: 1\r\n\r\na"

FINDINGS = {
    "two offers to upgrade in one read": ("request_heads", b"\0" + _OFFER * 2),
    "a dot segment before a fragment": ("path_prefix", b"/v1/a/..#"),
    "a dot segment before an escaped query": ("path_prefix", b"/v1/a/..%3F"),
    "our cookie as the value of a nameless one, after a tab": ("cookie_screen", b"=\tspace_token=a"),
    "our cookie after a no-break space": ("cookie_screen", b"\xa0space_token=a"),
}


@pytest.mark.parametrize(("name", "data"), FINDINGS.values(), ids=FINDINGS)
def test_what_broke_a_parser_no_longer_does(name, data):
    function, _ = TARGETS[name]
    function(data)
