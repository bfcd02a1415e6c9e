import io
import json

import pytest
from dotenv import dotenv_values
from hypothesis import given
from hypothesis import strategies as st

from space.model.env_files import parse_env_file
from space.model.errors import InvalidRequest

CLEAN = "# Settings\nA=1\n\nexport B = two words\nC='x\ny'\nD\nE=\"z\"\n"


@pytest.mark.parametrize(
    ("text", "env"),
    [
        ("", {}),
        (CLEAN, {"A": "1", "B": "two words", "C": "x\ny", "D": None, "E": "z"}),
        ("  A = 1  \n\t# c\n  ", {"A": "1"}),
        ("A=\nB=''\nC= # c\nD # c", {"A": "", "B": "", "C": "", "D": None}),
        ("A=a=b#c # d", {"A": "a=b#c"}),
        ("A=#fff", {"A": "#fff"}),
        ('A=" a # b " # c', {"A": " a # b "}),
        ('A=$B ${C}\nB="\\n$A\\"', {"A": "$B ${C}", "B": "\\n$A\\"}),
        ("A=it's\nB='{\"a\": 1}'", {"A": "it's", "B": '{"a": 1}'}),
        ('A="x\n# y\n\nB=z"', {"A": "x\n# y\n\nB=z"}),
        ("export=1\nexport A\nexported=2", {"export": "1", "A": None, "exported": "2"}),
        ("A=1\nA=2", {"A": "2"}),
        ("log.level=1\nmy-key=2", {"log.level": "1", "my-key": "2"}),
        ("A=a\u2028b\fc", {"A": "a\u2028b\fc"}),
    ],
)
def test_values_are_taken_literally(text, env):
    assert parse_env_file(text, ".env") == env


@pytest.mark.parametrize(
    ("text", "env"),
    [
        (r'X="{\"a\":1}"', {"X": '{"a":1}'}),
        (r"X='it\'s' # c", {"X": "it's"}),
        (r'X="a \" # b"', {"X": 'a " # b'}),
        (r'X="\"C:\\\" \n $A"', {"X": r'"C:\" \n $A'}),
        ('X="{\n \\"a\\": 1\n}"\nY=2', {"X": '{\n "a": 1\n}', "Y": "2"}),
        (r'X="\\host\new"', {"X": r"\\host\new"}),
        (r'X="C:\" # the "root"', {"X": "C:\\"}),
        ('X="C:\\"\nY=5"', {"X": "C:\\", "Y": '5"'}),
    ],
)
def test_backslashes_escape_only_in_a_value_with_an_escaped_quote(text, env):
    assert parse_env_file(text, ".env") == env


@given(st.dictionaries(st.text(), st.text() | st.text("\\\"'# $"), min_size=1))
def test_escaped_json_reads_as_python_dotenv_reads_it(document):
    value = json.dumps(document)
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    text = f'A=1\nX="{escaped}"\nB="2"\n'
    expected = {"A": "1", "X": value, "B": "2"}
    assert parse_env_file(text, ".env") == dotenv_values(stream=io.StringIO(text), interpolate=False)
    assert parse_env_file(text, ".env") == expected


@pytest.mark.parametrize(
    "text", [CLEAN.replace("\n", "\r\n"), CLEAN.replace("\n", "\r"), "\ufeff" + CLEAN, CLEAN.rstrip()]
)
def test_how_the_file_was_saved_does_not_matter(text):
    assert parse_env_file(text, ".env") == parse_env_file(CLEAN, ".env")


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("A: hunter2", "expected KEY=VALUE"),
        ("A hunter2", "expected KEY=VALUE"),
        ("=hunter2", "expected KEY=VALUE"),
        ("hunter2/x==", "expected KEY=VALUE"),
        ("1A=hunter2", "expected KEY=VALUE"),
        ('A="hunter2\nB=1', 'closing " is missing'),
        ("A='hunter2'x", "text follows"),
        ('A="hunter2\nB="x"', "text follows"),
        ('A="\\"hunter2\\"', "text follows"),
        ("A=hunter2\0", "NUL"),
        pytest.param("A=" + "hunter2" * 20_000, "value is longer", id="long value"),
        pytest.param("hunter2" * 20 + "=1", "key is longer", id="long key"),
    ],
)
def test_errors_name_the_line_but_nothing_on_it(entry, cause):
    with pytest.raises(InvalidRequest, match=f"^prod.env, line 3: .*{cause}") as caught:
        parse_env_file(f"Z='a\nb'\n{entry}\n", "prod.env")
    assert "hunter2" not in caught.value.message


@pytest.mark.parametrize(
    ("count", "size", "cause"),
    [(4097, 1, "4096 variables"), (33, 8000, "262144 bytes"), (200, 8000, "1048576")],
)
def test_the_whole_is_bounded(count, size, cause):
    with pytest.raises(InvalidRequest, match=cause):
        parse_env_file("".join(f"A{n}={'x' * size}\n" for n in range(count)), ".env")
