"""Encrypts the fields that may hold users' variables.

An encrypted value is a JSON string. Any other JSON is plaintext: an empty `env`, a template that comes with
the server, or a row from before encryption that has yet to be re-encrypted.
"""

import base64
import json
from dataclasses import dataclass
from typing import Any, TypeAlias
from uuid import UUID

from space.control.keyring import Keyring
from space.model.errors import KeyMissing

EVERYONE = UUID(int=0)
"""The owner of what belongs to no organization, such as the host's own templates."""

Encrypted: TypeAlias = str | dict[str, Any]


@dataclass(frozen=True)
class FieldCipher:
    purpose: str
    """A value decrypts only for the purpose and the organization that it was encrypted for."""

    def encrypt(self, keyring: Keyring, owner: UUID, value: object) -> str:
        sealed = keyring.derive("database", owner).seal(json.dumps(value), self.purpose)
        return f"{keyring.current}:{base64.b64encode(sealed).decode()}"

    def decrypt(self, keyring: Keyring, owner: UUID, stored: object) -> Any:
        if not isinstance(stored, str):
            return stored
        key_id, _, sealed = stored.rpartition(":")
        if key_id not in keyring.keys:
            raise KeyMissing.of(f"the stored {self.purpose}", key_id)
        plaintext = keyring.derive("database", owner).open(key_id, base64.b64decode(sealed), self.purpose)
        if plaintext is None:
            raise KeyMissing.wrong(f"the stored {self.purpose}", key_id)
        return json.loads(plaintext)


ENV = FieldCipher("env")
COMMAND = FieldCipher("command")
HISTORY = FieldCipher("history of commands")
COMMAND_OUTPUT = FieldCipher("command output")
BUILD_LOG = FieldCipher("build log")
DOCKERFILE = FieldCipher("Dockerfile")
MANIFEST = FieldCipher("template manifest")


@dataclass(frozen=True)
class ReencryptionTask:
    """An object in the store that may be in plaintext, or under an earlier key."""

    name: str
    """A snapshot's or a volume's id, or a template's digest."""
    is_plaintext: bool
    pass_number: int
