"""The installation's own keys: its API key, its certificate authority, and those that encrypt its data."""

import asyncio
import os
from pathlib import Path

from space.certificates import new_authority
from space.control.db import encryption, secrets
from space.control.db.database import Database
from space.control.keyring import Keyring
from space.host.accounts import API_USER, account
from space.installation import Installation
from space.linux import files
from space.model.credentials import Credential
from space.model.errors import HostError
from space.settings import Settings


def ensure(installation: Installation) -> None:
    """Creates the keys that are missing. A joined host has been given all that it needs."""
    if installation.is_joined:
        return
    if not installation.api_key_file.exists():
        replace_api_key(installation)
    if not installation.authority_file.exists():
        key, certificate = new_authority(f"Space egress gateway {installation.id}")
        files.write_atomically(installation.authority_file, key + certificate, mode=0o600)
    directory = installation.keyring_file.parent
    directory.mkdir(mode=0o750, exist_ok=True)
    os.chown(directory, 0, account(API_USER).pw_gid)
    if not installation.keyring_file.exists():
        installation.default_group_file.touch(0o600)  # It is new, and not an upgrade.
        _write(installation, Keyring().with_new_key())


def replace_api_key(installation: Installation) -> None:
    """The api revokes the earlier key when it next starts."""
    files.write_atomically(installation.api_key_file, f"{Credential.API_KEY.new()}\n".encode(), mode=0o600)


def rotate(settings: Settings) -> tuple[int, int]:
    """Re-encrypts the database. Returns how many secrets it did, and how many values did not open."""
    installation = settings.installation
    if not installation.is_up():
        raise HostError("the server must be up", hint="Run `space up --detach`.")

    async def reseal(keyring: Keyring) -> tuple[int, int]:
        url = installation.database_url_file.read_text()
        async with Database.open(url, installation.keyring_file) as database:
            async with database.transaction() as connection:
                # Waits for any write that read the keyring before the new key was in it.
                await secrets.lock_table(connection)
                done, unopened = await secrets.reencrypt(connection, keyring)
            return done, unopened + await encryption.reencrypt_rows(database)

    with files.locked(installation.data_dir / "keys.lock"):
        # The key is on disk before anything needs it, so an interruption loses nothing.
        _write(installation, keyring := Keyring.read(installation.keyring_file).with_new_key())
        return asyncio.run(reseal(keyring))


def add_to_file(path: Path) -> str:
    """Adds a key and returns its id. It is not current, so every api can get it before any uses it."""
    added = Keyring().with_new_key()
    _rewrite(path, Keyring(added.keys | Keyring.read(path).keys))
    return added.current


def use_in_file(path: Path, key_id: str) -> None:
    others = dict(Keyring.read(path).keys)
    if not (key := others.pop(key_id, None)):
        raise HostError(
            f"{path} has no key {key_id}", hint="Give the id that `space secret add-key` printed."
        )
    _rewrite(path, Keyring(others | {key_id: key}))


def _rewrite(path: Path, keyring: Keyring) -> None:
    before = path.stat()
    files.write_atomically(path := path.resolve(), keyring.encode(), mode=before.st_mode & 0o777)
    os.chown(path, before.st_uid, before.st_gid)


def _write(installation: Installation, keyring: Keyring) -> None:
    """Writes the keyring, whose directory admits only root and the api."""
    files.write_atomically(installation.keyring_file, keyring.encode())
