"""The private PostgreSQL. It has no TCP port and no password: the kernel says who is at its socket."""

import os
import pwd
import shlex
from pathlib import Path

from space.host.accounts import API_USER, DATABASE_USER, account
from space.installation import Installation, is_rootless
from space.linux import files
from space.linux.commands import Argv, find, run
from space.linux.jail import Jail, as_user
from space.model.errors import HostError

_OPTIONS = {
    "listen_addresses": "",
    "unix_socket_directories": "/socket",
    "shared_buffers": "64MB",
    "jit": "off",
    # An error's details quote rows, and rows hold sandboxes' variables.
    "log_error_verbosity": "terse",
    "log_checkpoints": "off",
}
# PostgreSQL refuses uid 0, and any without a name. So a rootless one runs in a namespace that calls it this.
_ROOTLESS_USER = "daemon"


def installed_versions() -> dict[int, Path]:
    """Returns the directory of each major version's programs."""
    found = Path("/usr/lib/postgresql").glob("*/bin/postgres")
    versions = {int(path.parts[-3]): path.parent for path in found if path.parts[-3].isdigit()}
    if not versions and (program := find("postgres")):
        versions[int(run([program, "--version"]).split()[2].split(b".")[0])] = Path(program).parent
    return versions


def url(installation: Installation) -> str:
    return f"postgresql://space@/space?host={installation.database_socket_dir}"


def initialize(installation: Installation) -> None:
    programs = max(installed_versions().items())[1]
    owner = account(DATABASE_USER)
    with files.building(installation.database_dir) as data:
        data.mkdir(mode=0o700)
        os.chown(data, owner.pw_uid, owner.pw_gid)
        options = shlex.split("-D /data --encoding=UTF8 --locale=C --data-checksums --no-sync")
        run(_jailed(data, [programs / "initdb", *options]), timeout_s=300, name="initdb")
        # The api's role owns its database and nothing else.
        statements = b"CREATE ROLE space LOGIN\nCREATE DATABASE space OWNER space\n"
        single: Argv = [programs / "postgres", *shlex.split("--single -D /data -c exit_on_error=on postgres")]
        run(_jailed(data, single), stdin=statements, timeout_s=300, name="postgres")
        # A rootless api has the database's own uid, and must not be its superuser.
        superuser = "" if is_rootless() else f"local all {DATABASE_USER} peer\n"
        callers = [_ROOTLESS_USER] if is_rootless() else [API_USER, "root"]
        (data / "pg_hba.conf").write_text(f"local space space peer map=space\n{superuser}")
        (data / "pg_ident.conf").write_text("".join(f"space {name} space\n" for name in callers))


def server(installation: Installation) -> tuple[Jail, Argv]:
    owner = account(DATABASE_USER)
    installation.database_socket_dir.mkdir(exist_ok=True)
    os.chown(installation.database_socket_dir, owner.pw_uid, owner.pw_gid)
    options = [f"--{name}={value}" for name, value in _OPTIONS.items()]
    argv: Argv = [programs_for(installation) / "postgres", "-D", "/data", *options]
    jail, argv = _confined(installation.database_dir, argv)
    return jail.write(installation.database_socket_dir, "/socket"), argv


def is_ready(installation: Installation) -> bool:
    try:
        pg_isready = programs_for(installation) / "pg_isready"
        run([pg_isready, "-h", installation.database_socket_dir, "-p", "5432", "-U", "space"])
    except HostError:
        return False
    return True


def programs_for(installation: Installation) -> Path:
    version = int((installation.database_dir / "PG_VERSION").read_text())
    if not (programs := installed_versions().get(version)):
        raise HostError(
            f"the database was made by PostgreSQL {version}, which is no longer installed",
            hint=f"Install postgresql-{version}, or convert {installation.database_dir} with pg_upgrade.",
        )
    return programs


def _confined(data: Path, argv: Argv) -> tuple[Jail, Argv]:
    jail = Jail().host_programs().scratch("/dev/shm").scratch("/tmp").read(Path("/etc")).write(data, "/data")
    if is_rootless():
        uid = str(pwd.getpwnam(_ROOTLESS_USER).pw_uid)
        # With pids of its own, it cannot take one of the user's other processes for its earlier self.
        jail.own_processes().options("--unshare-user", "--uid", uid, "--gid", uid, "--cap-drop", "ALL")
        return jail.options("--unshare-net"), argv
    owner = account(DATABASE_USER)
    return jail, as_user(owner.pw_uid, owner.pw_gid, argv)


def _jailed(data: Path, argv: Argv) -> Argv:
    jail, argv = _confined(data, argv)
    return jail.command(argv)
