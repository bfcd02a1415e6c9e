import pytest

from space.model.documents import has_too_many_values
from space.model.limits import MAX_BODY_VALUES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_no_encoding_hides_values(encoding):
    # In the wide encodings, the first character holds the byte of a quotation mark.
    assert has_too_many_values(f'["\u2200", {"0," * MAX_BODY_VALUES}""]'.encode(encoding))
    assert not has_too_many_values('["\u2200", 0, ""]'.encode(encoding))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_punctuation_in_a_string_is_not_counted(encoding):
    text = '\u2200[{,\\"' * MAX_BODY_VALUES
    assert not has_too_many_values(f'["{text}"]'.encode(encoding))
