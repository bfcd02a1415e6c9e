"""bin/environment, in a checkout of its own whose pip does nothing."""

import shutil
import subprocess
import sys
from pathlib import Path

SCRIPT = """
set -euo pipefail
source bin/environment
find_python() { echo without_pip; }
without_pip() { "$0" "$@" --without-pip; }
ensure_environment runtime.txt
"""


def test_the_environment_is_made_again_only_when_python_changes_its_minor_version(tmp_path):
    for directory in ("bin", "requirements", "src"):
        (tmp_path / directory).mkdir()
    shutil.copy(Path(__file__).parents[2] / "bin/environment", tmp_path / "bin")
    (tmp_path / "requirements/runtime.txt").touch()
    (tmp_path / "src/pip.py").touch()

    def ensure():
        argv = ["bash", "-c", SCRIPT, sys.executable]
        return subprocess.run(argv, cwd=tmp_path, check=True, capture_output=True, text=True).stderr

    assert "Making" in ensure()
    assert not ensure()
    [packages] = (tmp_path / ".venv/lib").iterdir()
    packages.rename(packages.with_name("python3.10"))  # As if that version had made it.
    said = ensure()
    assert "Making" in said
    assert "Installing" in said
    assert not ensure()
