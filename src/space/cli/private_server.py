"""Starts a private server from a process of its own, since none can leave the server's user namespace."""

import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from space.cli import local_server
from space.installation import Installation
from space.model.errors import HostError, SpaceError


def ensure(installation: Installation) -> None:
    import_module("space.host")  # The client alone lacks it, which is for this process to explain.
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__, installation.data_dir],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))},
    )
    if child.stdout:
        raise SpaceError.from_json(json.loads(child.stdout))
    if child.returncode:
        raise HostError(f"the server did not start; see {installation.log_dir}")


def _main() -> None:
    from space.host import private

    try:
        private.enter(Installation(Path(sys.argv[1]), is_private=True))
        local_server.ensure_as_root(assume_yes=True)
    except SpaceError as error:
        print(json.dumps(error.to_json()))
    except OSError as error:
        print(json.dumps(HostError(str(error)).to_json()))
    except KeyboardInterrupt:
        sys.exit(1)


if __name__ == "__main__":
    _main()
