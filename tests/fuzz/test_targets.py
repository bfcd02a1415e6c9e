import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_the_seeds_are_accepted(name):
    """A seed that is refused would leave the fuzzer outside the parser."""
    function, seeds = TARGETS[name]
    assert all(map(function, seeds))
