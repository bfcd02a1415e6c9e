"""The private PostgreSQL. It has no TCP port and no password: the kernel says who is at its socket."""

import os
import shlex
from pathlib import Path

from space.host.accounts import API_USER, DATABASE_USER, account
from space.installation import Installation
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
        (data / "pg_hba.conf").write_text(
            f"local space space peer map=space\nlocal all {DATABASE_USER} peer\n"
        )
        (data / "pg_ident.conf").write_text(f"space {API_USER} space\nspace root space\n")


def server(installation: Installation) -> tuple[Jail, Argv]:
    owner = account(DATABASE_USER)
    installation.database_socket_dir.mkdir(exist_ok=True)
    os.chown(installation.database_socket_dir, owner.pw_uid, owner.pw_gid)
    options = [f"--{name}={value}" for name, value in _OPTIONS.items()]
    jail = _jail(installation.database_dir).write(installation.database_socket_dir, "/socket")
    return jail, as_user(
        owner.pw_uid, owner.pw_gid, [programs_for(installation) / "postgres", "-D", "/data", *options]
    )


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


def _jail(data: Path) -> Jail:
    return Jail().host_programs().scratch("/dev/shm").scratch("/tmp").read(Path("/etc")).write(data, "/data")


def _jailed(data: Path, argv: Argv) -> Argv:
    owner = account(DATABASE_USER)
    return _jail(data).command(as_user(owner.pw_uid, owner.pw_gid, argv))
