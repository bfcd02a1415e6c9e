"""The unprivileged users that services run as."""

import os
import pwd
from pathlib import Path

from space.installation import RUNTIME_ROOT, is_rootless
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
    """Returns a system user, and creates it if it does not exist. Without root, all are the one user."""
    if is_rootless():
        return pwd.struct_passwd((name, "x", 0, 0, "", "/nonexistent", "/usr/sbin/nologin"))
    with files.locked(RUNTIME_ROOT / "accounts.lock"):
        try:
            return pwd.getpwnam(name)
        except KeyError:
            options = ["--system", "--user-group", "--home-dir=/nonexistent", "--shell=/usr/sbin/nologin"]
            run(["useradd", *options, name])
            return pwd.getpwnam(name)


def write_for(user: pwd.struct_passwd, directory: Path, contents: dict[str, bytes]) -> dict[str, Path]:
    """Replaces `directory` with files that only the user can read. Returns their paths by name."""
    files.remove(directory)
    for name, content in contents.items():
        directory.mkdir(mode=0o700, exist_ok=True)
        files.write_atomically(directory / name, content, mode=0o400, durable=False)
        os.chown(directory / name, user.pw_uid, user.pw_gid)
    return {name: directory / name for name in contents}
