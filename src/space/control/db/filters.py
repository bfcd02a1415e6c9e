"""Conditions that several tables' queries share."""

from collections.abc import Sequence

IN_SCOPE = """organization_id = $caller.organization_id
    AND ($caller.only_project::uuid IS NULL OR project_id = $caller.only_project)"""
"""The caller has access to the row."""

HAS_METADATA = """NOT EXISTS (
    SELECT FROM unnest($metadata_keys::text[], $metadata_values::text[]) AS wanted (key, value)
    WHERE metadata ->> wanted.key IS DISTINCT FROM wanted.value
)"""

KEY_IS_VALID = "coalesce(api_keys.expires_at > now(), true)"

COMMIT_ASYNCHRONOUSLY = "set_config('synchronous_commit', 'off', true)"
"""Its transaction commits without waiting for the disk. Others see it at once, but a crash can lose it."""

SIGN_IN_IS_VALID = """(token.sign_in IS NULL OR EXISTS (
    SELECT FROM sign_ins WHERE sign_ins.fingerprint = token.sign_in AND sign_ins.expires_at > now()
))"""
"""The console's sign-in that got the row `token`, if one did, has not ended."""


def metadata_filter(pairs: Sequence[tuple[str, str]]) -> dict[str, object]:
    """Returns the parameters of HAS_METADATA."""
    return {"metadata_keys": [key for key, _ in pairs], "metadata_values": [value for _, value in pairs]}
