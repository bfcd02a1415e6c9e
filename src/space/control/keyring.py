"""The keys that stored data is encrypted under. They are in a file, so a copy of the data opens nothing."""

import hmac
import json
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self
from uuid import UUID

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from space.model.errors import HostError
from space.model.object_keys import ObjectKeys

_FORMAT = b"\x01"
_NONCE_BYTES = 12


@dataclass(frozen=True)
class Keyring:
    """The last key encrypts. Earlier ones are kept, since backups of the database still need them."""

    keys: dict[str, bytes] = field(default_factory=dict, repr=False)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] != 1:
                raise HostError(f"{path} was written by a later release", hint="Upgrade Space.")
            return cls({entry["id"]: bytes.fromhex(entry["key"]) for entry in stored["keys"]})
        except (OSError, ValueError, LookupError, TypeError):
            raise HostError(f"the keys in {path} cannot be read", hint="Restore it from a backup.") from None

    def encode(self) -> bytes:
        listed = [{"id": key_id, "key": key.hex()} for key_id, key in self.keys.items()]
        return json.dumps({"version": 1, "keys": listed}).encode()

    def with_new_key(self) -> "Keyring":
        return Keyring(self.keys | {secrets.token_hex(8): AESGCM.generate_key(256)})

    @property
    def current(self) -> str:
        return next(reversed(self.keys))

    def derive(self, purpose: Literal["database", "objects", "requests"], owner: UUID) -> "Keyring":
        """Derives an organization's keys for one purpose, under the same ids. They reveal no other key."""
        label = f"{purpose} of {owner}".encode()
        return Keyring({key_id: hmac.digest(key, label, "sha256") for key_id, key in self.keys.items()})

    def object_keys(self, owner: UUID) -> ObjectKeys:
        """Returns a worker's keys. They decrypt nothing in the database, and nothing of another owner's."""
        derived = self.derive("objects", owner).keys
        return ObjectKeys(owner, {key_id: key.hex() for key_id, key in derived.items()})

    def signatures(self, text: str) -> list[str]:
        """Returns a 128-bit hex signature under each key, the current key's first."""
        subkeys = (hmac.digest(key, b"tokens", "sha256") for key in reversed(self.keys.values()))
        return [hmac.digest(subkey, text.encode(), "sha256")[:16].hex() for subkey in subkeys]

    def seal(self, value: str, context: str) -> bytes:
        """Encrypts a value that decrypts only in the same context, so a row cannot be passed off as
        another.
        """
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return (
            _FORMAT + nonce + AESGCM(self.keys[self.current]).encrypt(nonce, value.encode(), context.encode())
        )

    def open(self, key_id: str, sealed: bytes, context: str) -> str | None:
        """Decrypts a value. Returns None if its key is missing, or it has been altered."""
        if key_id not in self.keys or not sealed.startswith(_FORMAT):
            return None
        nonce, text = sealed[1 : 1 + _NONCE_BYTES], sealed[1 + _NONCE_BYTES :]
        try:
            return AESGCM(self.keys[key_id]).decrypt(nonce, text, context.encode()).decode()
        except (InvalidTag, ValueError):
            return None
