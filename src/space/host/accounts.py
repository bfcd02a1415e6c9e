"""The unprivileged users that services run as."""

import os
import pwd

from space.installation import RUNTIME_ROOT
from space.linux import files
from space.linux.commands import run
from space.model.errors import HostError

API_USER = "space-api"
GATEWAY_USER = "space-gateway"
RELAY_USER = "space-node"
DATABASE_USER = "space-db"


def require_root(action: str) -> None:
    if os.geteuid() != 0:
        raise HostError(
            f"{action} needs root",
            hint="Use sudo; or, to use a server that is already up, set SPACE_API_URL and SPACE_API_KEY.",
        )
    os.umask(0o022)  # Jailed users read what set-up builds.


def account(name: str) -> pwd.struct_passwd:
    """Returns a system user, and creates it if it does not exist."""
    with files.locked(RUNTIME_ROOT / "accounts.lock"):
        try:
            return pwd.getpwnam(name)
        except KeyError:
            options = ["--system", "--user-group", "--home-dir=/nonexistent", "--shell=/usr/sbin/nologin"]
            run(["useradd", *options, name])
            return pwd.getpwnam(name)
