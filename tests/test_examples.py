import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.exhaustive
def test_rollouts(server):
    *rollouts, best = server.cli(program=(sys.executable, EXAMPLES / "rollouts.py")).stdout.splitlines()
    scores = [float(line.split()[-1]) for line in rollouts]
    assert len(set(scores)) == 16
    assert best == f"best: {max(scores):.6f}"
    assert not [info for info in server.client.list() if "rollout_of" in info.metadata]
