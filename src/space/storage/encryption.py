"""How chunks and manifests are named and encrypted. docs/storage.md gives the format."""

import hmac
import re
import secrets

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from space.model.errors import KeyMissing
from space.model.object_keys import ObjectKeys
from space.model.text import printable
from space.storage.manifests import Chunk, DirectoryManifest
from space.storage.objects import Damaged

_VERSION = 2
_HEADER = re.compile(rb"([0-9]{1,4}) ([ -~]{1,128})\n([0-9a-f ]*)\n")
_NONCE_BYTES = 12


class Codec:
    """Leaves everything in plaintext: for what belongs to no organization, and earlier releases' objects."""

    key_id: str | None = None

    def name_of(self, chunk: Chunk) -> str:
        return chunk.sha256

    def encode_chunk(self, chunk: Chunk, packed: bytes) -> bytes:
        return packed

    def decode_chunk(self, chunk: Chunk, stored: bytes) -> bytes | None:
        """Returns None if the chunk has been altered."""
        return stored

    def encode_manifest(self, key: str, plaintext: bytes, chunk_names: set[str]) -> bytes:
        return plaintext


class _Cipher(Codec):
    def __init__(self, keys: ObjectKeys, key_id: str) -> None:
        self.key_id = key_id
        self._secret = bytes.fromhex(keys.by_id[key_id])

    def name_of(self, chunk: Chunk) -> str:
        return self._derive(f"name {chunk.sha256}")[:16].hex()

    def encode_chunk(self, chunk: Chunk, packed: bytes) -> bytes:
        return self._encrypt(f"chunk {chunk.sha256}", packed, b"")

    def decode_chunk(self, chunk: Chunk, stored: bytes) -> bytes | None:
        return self.decrypt(f"chunk {chunk.sha256}", stored, b"")

    def encode_manifest(self, key: str, plaintext: bytes, chunk_names: set[str]) -> bytes:
        header = f"{_VERSION} {self.key_id}\n{' '.join(sorted(chunk_names))}\n".encode()
        return header + self._encrypt(f"manifest {key}", plaintext, header)

    def decrypt(self, label: str, stored: bytes, header: bytes) -> bytes | None:
        view = memoryview(stored)
        try:
            return AESGCM(self._derive(label)).decrypt(view[:_NONCE_BYTES], view[_NONCE_BYTES:], header)
        except (InvalidTag, ValueError):
            return None

    def _encrypt(self, label: str, data: bytes, header: bytes) -> bytes:
        """Each object has its own key, so it opens under no other name, and random nonces never run short."""
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return nonce + AESGCM(self._derive(label)).encrypt(nonce, data, header)

    def _derive(self, label: str) -> bytes:
        return hmac.digest(self._secret, label.encode(), "sha256")


def codec_for(keys: ObjectKeys | None) -> Codec:
    """Returns the codec for writing, which uses the current key."""
    return _Cipher(keys, keys.current) if keys else Codec()


def decode_manifest(key: str, stored: bytes, keys: ObjectKeys | None) -> tuple[bytes, Codec]:
    """Returns the plaintext and its chunks' codec. With keys, it accepts only what they encrypted."""
    if not keys:
        return stored, Codec()
    header = _header(key, stored)
    if (key_id := header[2].decode()) not in keys.by_id:
        raise KeyMissing.of(key, printable(key_id))
    cipher = _Cipher(keys, key_id)
    if (plaintext := cipher.decrypt(f"manifest {key}", stored[header.end() :], header[0])) is None:
        raise Damaged(f"the manifest of {key} is damaged: it does not open with its organization's key")
    return plaintext, cipher


def chunks_named_by(key: str, stored: bytes) -> set[str]:
    """Returns a manifest's chunk names. It needs no keys, so that any host can collect garbage."""
    if stored.startswith(b"{"):
        return DirectoryManifest.decode(stored, key).chunks
    return set(_header(key, stored)[3].decode().split())


def _header(key: str, stored: bytes) -> re.Match[bytes]:
    if not (header := _HEADER.match(stored)):
        raise Damaged(f"the manifest of {key} is damaged: it is not an encrypted manifest")
    if int(header[1]) != _VERSION:
        raise Damaged(f"{key} was stored by a later release; upgrade Space")
    return header
