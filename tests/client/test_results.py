"""What a result shows of itself."""

import pickle

import pytest

from space import CommandFailed, CommandTimedOut, Result


def test_the_repr_shows_the_output_and_controls_no_terminal():
    assert repr(Result(1, "exited", None, False, "é\n".encode(), b"\x1b[2J\xc2\x9b")) == (
        "Result(exit_code=1, status='exited', reason=None, truncated=False, "
        "stdout='é\\n', stderr='\\x1b[2J\\x9b')"
    )


def test_the_repr_of_long_output_has_its_start_and_its_end():
    shown = repr(Result(0, "exited", None, False, b"first" + b"." * 10**7 + b"last", b""))
    assert len(shown) < 2200
    assert "stdout='first." in shown
    assert f" {10**7 + 9 - 2000} more bytes " in shown
    assert ".last', stderr=''" in shown


@pytest.mark.parametrize("exit_code", [0, 137])
def test_a_timeout_is_named_whatever_the_exit_code(exit_code):
    with pytest.raises(CommandFailed, match="timed out, and was killed: step 3") as failed:
        Result(exit_code, "timed_out", None, False, b"step 3\n", b"").check()
    copy = pickle.loads(pickle.dumps(failed.value))
    assert (type(copy), copy.result) == (CommandTimedOut, failed.value.result)


def test_a_kill_is_not_taken_for_a_timeout():
    with pytest.raises(CommandFailed, match=r"^exit code 137 \(signaled\)$") as failed:
        Result(137, "signaled", None, False, b"", b"").check()
    assert not isinstance(failed.value, CommandTimedOut)
