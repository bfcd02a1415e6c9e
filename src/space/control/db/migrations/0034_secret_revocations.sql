-- Policies outlive a secret, so storing its name again gives their sandboxes a credential. A caller can ask first.
CREATE TABLE secret_revocations (
    organization_id uuid NOT NULL REFERENCES organizations ON DELETE CASCADE,
    project_id      uuid REFERENCES projects ON DELETE CASCADE,
    sandbox_id      text COLLATE "C" REFERENCES sandboxes ON DELETE CASCADE,
    name            text COLLATE "C" NOT NULL,
    revoked_at      timestamptz NOT NULL DEFAULT now()
);
CREATE UNIQUE INDEX secret_revocations_named
    ON secret_revocations (organization_id, name, coalesce(sandbox_id, project_id::text, ''));
CREATE INDEX secret_revocations_of_sandbox ON secret_revocations (sandbox_id) WHERE sandbox_id IS NOT NULL;
