"""Limits the number of values in an untrusted JSON document."""

import re
from itertools import islice

from space.model.limits import MAX_BODY_VALUES

TOO_MANY_VALUES = f"the body holds more than {MAX_BODY_VALUES} values"

# A string need not end, or each of its quotation marks would start another search.
_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|([,\[{])', re.DOTALL)


def has_too_many_values(document: bytes | bytearray) -> bool:
    """Call this before parsing: two bytes of JSON can become a kilobyte of objects and errors."""
    if sum(map(document.count, b",[{")) <= MAX_BODY_VALUES:
        return False
    if b"\0" in document:  # Not JSON in UTF-8, so its strings cannot be told apart, and every mark counts.
        return True
    tokens = _TOKEN.finditer(document)
    # A value has at most one mark before it, a key, and a string.
    marks = sum(bool(token[1]) for token in islice(tokens, 3 * MAX_BODY_VALUES))
    return marks > MAX_BODY_VALUES or any(tokens)
