"""Tokens that are derived and never stored: each is the UUID of what it opens, and a signature of that."""

import hmac
from uuid import UUID

from space.control.egress.keyring import Keyring
from space.model.credentials import Credential


def issue(keyring: Keyring, kind: Credential, subject: UUID) -> str:
    return valid(keyring, kind, subject)[0]


def valid(keyring: Keyring, kind: Credential, subject: UUID) -> list[str]:
    """Those from before a rotation stay valid for as long as their key is kept."""
    return [f"{kind}_{subject.hex}{each}" for each in keyring.signatures(f"{kind} {subject}")]


def subject_of(keyring: Keyring, kind: Credential, token: str | None) -> UUID | None:
    """None unless it is a valid token of this kind."""
    if not token or not kind.matches(token):
        return None
    subject = UUID(token.partition("_")[2][:32])
    return (
        subject if any(hmac.compare_digest(token, each) for each in valid(keyring, kind, subject)) else None
    )
