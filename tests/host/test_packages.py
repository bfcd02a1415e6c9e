import io

import pytest

from space.host import packages
from space.host.terminal import Terminal
from space.model.errors import HostError


class Keyboard(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("answer", ["n\n", "No\n", ""])
def test_a_terminal_is_told_and_asked_first(monkeypatch, capsys, answer):
    monkeypatch.setattr("sys.stdin", Keyboard(answer))
    with pytest.raises(HostError, match="nothing was installed"):
        packages.install(["one", "two"], Terminal())
    assert "will install these packages: one two\nGo ahead?" in capsys.readouterr().err


@pytest.mark.parametrize(("assume_yes", "answer"), [(True, "n\n"), (False, "\n"), (False, "YES\n")])
def test_what_counts_as_yes(monkeypatch, assume_yes, answer):
    monkeypatch.setattr("sys.stdin", Keyboard(answer))
    assert Terminal(assume_yes=assume_yes).confirm("Go ahead?")
