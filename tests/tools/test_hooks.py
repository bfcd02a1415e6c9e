import base64
import os
import random
import shutil
import subprocess
import sys

from space.certificates import key_pem, new_key
from space.model.credentials import Credential
from tools import ROOT


def test_the_hooks_stop_secrets_and_lint_with_no_network(offline, tmp_path):
    for name in (".pre-commit-config.yaml", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (tmp_path / "tools").symlink_to(ROOT / "tools")
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    noise = base64.b64encode(random.Random(1).randbytes(45)).decode()
    bad = {
        "space.txt": f"export SPACE_API_KEY={Credential.API_KEY.new()}\n",
        "key.txt": key_pem(new_key()).decode(),
        "url.txt": "postgresql://space:" + "k8Jw2xQp@db.example.com/space\n",
        "noise.txt": f'value = "{noise}"\n',
        "unused.py": "import os\n",
        "ugly.py": "x=1\n",
    }
    good = {"fine.py": f'SHA256 = "{"9f86d081" * 8}"\nURL = "https://user:PASSWORD@example.com"\n'}

    def check(files):
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        argv = [sys.executable, "-m", "pre_commit", "run", "--files", *files]
        env = os.environ | {"PRE_COMMIT_HOME": str(tmp_path / "home")}
        return subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)

    assert (passed := check(good)).returncode == 0, passed.stdout
    assert (failed := check(bad)).returncode == 1
    assert [name for name in bad if name not in failed.stdout] == []
