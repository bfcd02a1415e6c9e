"""API keys and attachment tokens. Only their hashes are stored."""

import hashlib
import re
import secrets
from enum import StrEnum


class Credential(StrEnum):
    API_KEY = "spk"
    ATTACHMENT_TOKEN = "dpt"
    PORT_TOKEN = "prt"

    def new(self) -> str:
        return f"{self}_{secrets.token_hex(32)}"

    def matches(self, text: str) -> bool:
        return re.fullmatch(f"{self}_[0-9a-f]{{64}}", text) is not None


def fingerprint(secret: str) -> bytes:
    # 256 random bits need neither salt nor stretching.
    return hashlib.sha256(secret.encode()).digest()
