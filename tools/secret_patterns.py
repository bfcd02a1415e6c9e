"""Teaches the secret scanner Space's own keys and tokens."""

import re

from detect_secrets.plugins.base import RegexBasedDetector

from space.model.credentials import Credential


class SpaceCredentialDetector(RegexBasedDetector):
    secret_type = "Space key or token"
    denylist = (re.compile(rf"(?:{'|'.join(Credential)})_[0-9a-f]{{64}}"),)
