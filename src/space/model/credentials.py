"""API keys and tokens. Only their hashes are stored, or nothing if they are derived."""

import hashlib
import re
import secrets
from enum import StrEnum


class Credential(StrEnum):
    API_KEY = "spk"
    ATTACHMENT_TOKEN = "dpt"
    PORT_TOKEN = "prt"
    SIGN_IN_CODE = "sic"
    CONSOLE_TOKEN = "cst"
    E2B_API_KEY = "e2b"
    """An API key, as some of E2B's SDKs insist on having it spelt."""
    ACCESS_TOKEN = "sat"
    TRAFFIC_TOKEN = "stt"
    PORTS_KEY = "ppk"
    """The key of a sandbox's public ports, in what E2B's `get_host` returns."""
    VOLUME_TOKEN = "vlt"
    UPLOAD_TOKEN = "upt"

    def new(self) -> str:
        return f"{self}_{secrets.token_hex(32)}"

    def matches(self, text: str) -> bool:
        return re.fullmatch(f"{self}_[0-9a-f]{{64}}", text) is not None

    def with_prefix(self, secret: str) -> str:
        return f"{self}_{secret.partition('_')[2]}"


def fingerprint(secret: str) -> bytes:
    # 256 random bits need neither salt nor stretching.
    return hashlib.sha256(secret.encode()).digest()
