"""Gives the jailed api what it needs to export telemetry."""

import os
import pwd

from space.installation import Installation
from space.linux import files
from space.telemetry.variables import Export


def for_jail(installation: Installation, user: pwd.struct_passwd) -> Export:
    """Copies the exporter's certificates and key, which the user may not be able to read."""
    export, directory = Export.of(), installation.runtime_dir / "otlp"
    files.remove(directory)
    for name, original in export.files.items():
        directory.mkdir(mode=0o700, exist_ok=True)
        files.write_atomically(copy := directory / name, original.read_bytes(), mode=0o400, durable=False)
        os.chown(copy, user.pw_uid, user.pw_gid)
        export.variables[name] = str(copy)
    return export
