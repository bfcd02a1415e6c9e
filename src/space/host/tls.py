"""A copy of the operator's certificate and key, which the api's user may not be able to read themselves."""

import os

from space.host.accounts import API_USER, account
from space.linux import files
from space.settings import Settings
from space.tls import ServerCertificate, file_versions


class TlsCopy:
    def __init__(self, settings: Settings) -> None:
        self.path = settings.installation.runtime_dir / "tls" / "api.pem"
        self._files = settings.tls_files
        self._versions: object = ()

    def refresh(self) -> None:
        """Copies the files if they have changed. A pair that does not load leaves the last copy as it is."""
        if not self._files or self._versions == (versions := file_versions(self._files)):
            return
        self._versions = versions
        ServerCertificate(*self._files)
        self.path.parent.mkdir(mode=0o750, exist_ok=True)
        os.chown(self.path.parent, 0, account(API_USER).pw_gid)
        self.path.parent.chmod(0o2750)  # So that the copy is the api's group's from the start.
        files.write_atomically(
            self.path, b"\n".join(path.read_bytes() for path in self._files), mode=0o640, durable=False
        )
