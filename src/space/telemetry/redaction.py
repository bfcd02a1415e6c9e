"""A last defence: no message should hold a secret, but a library's may quote a URL or a header."""

import re

from space.model.credentials import Credential

_SECRETS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"((?:{'|'.join(Credential)})_)[0-9a-f]{{16,}}",
        r"(://)(?!USER:PASSWORD@)[^/\s]+(?=@)",  # Not where an error shows what a URL should look like.
        r"""([?&][\w.%-]{1,64}=)[^&\s'"]+""",
        r"(\b(?:bearer|basic) )[\w.~+/=-]{16,}",
    )
]


def redacted(text: str) -> str:
    for secret in _SECRETS:
        text = secret.sub(r"\1[redacted]", text)
    return text
