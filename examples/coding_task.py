"""A coding agent's loop: clone a project, install it, run its tests, edit it, and compare with a fork.

python examples/coding_task.py REPOSITORY_URL [INDEX_URL]

The project is idna, from https://github.com/kjd/idna or any copy that has its tag v3.10.
"""

import re
import sys
from urllib.parse import urlsplit

from space import Client, Shell, policy

SET_UP = """
set -e
git clone --quiet --branch v3.10 "$REPOSITORY" ~/project
cd ~/project
python3 -m venv --system-site-packages --without-pip ~/venv
source ~/venv/bin/activate
python -m pip install --quiet --editable .
export PYTHONDONTWRITEBYTECODE=1
check() { python -m unittest tests.test_idna; }
"""


def outcome(shell: Shell) -> str:
    """The shell still has its directory, its virtual environment and the function `check`."""
    result = shell.run("check", timeout="5m")
    failed = re.findall(r"(?m)^(?:FAIL|ERROR): (\w+)", result.stderr)
    return f"fails {', '.join(failed) or result.stderr}" if result.exit_code else "passes"


def main(repository: str, index: str | None = None) -> None:
    hosts = [urlsplit(url).netloc for url in (repository, index) if url]
    network = policy(hosts, profiles=[] if index else ["packages"])
    env = {"PIP_INDEX_URL": index} if index else {}
    with Client() as client, client.create(network_policy=network, env=env, max_lifetime="30m") as sandbox:
        shell = sandbox.open_shell(user="user", env={"REPOSITORY": repository})
        shell.run(SET_UP, timeout="10m").check()
        print(
            "installed:", shell.run("(cd / && python -c 'import idna; print(idna.__file__)')").stdout.strip()
        )
        print("as cloned:", outcome(shell))

        sandbox.files.as_user("user").edit("~/project/idna/core.py", "len(label) > 63", "len(label) > 64")
        print("edited:", shell.run("git diff --name-only").stdout.strip())

        with sandbox.fork()[0] as fork:
            copy = fork.shell(shell.name)
            copy.run("git restore .").check()
            print("with the edit:", outcome(shell))
            print("in a fork without it:", outcome(copy))


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
