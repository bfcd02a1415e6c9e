"""Starts the private server in a data directory, and prints any error as JSON. `local_server` runs this."""

import json
import sys
from pathlib import Path

from space.cli import local_server
from space.installation import Installation
from space.model.errors import HostError, SpaceError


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
