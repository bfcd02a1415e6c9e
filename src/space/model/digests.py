"""Content digests."""

import hashlib
import json

DIGEST_PATTERN = "^sha256:[0-9a-f]{64}$"


def canonical(value: object) -> bytes:
    """Returns the canonical JSON of a value. Stored digests depend on it, so it never changes."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def digest_of(value: object) -> str:
    return digest_of_bytes(canonical(value))


def digest_of_bytes(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def hex_of(digest: str) -> str:
    return digest.removeprefix("sha256:")
