ALTER TABLE sandboxes
    ADD COLUMN term         jsonb,
    -- Null until it is ready. While it is suspended, the moment that its retention counts from.
    ADD COLUMN term_ends_at timestamptz,
    -- What the E2B edge was asked for, where Space has no setting of its own.
    ADD COLUMN e2b          jsonb;

-- NAME:TAG, by which an organization can make sandboxes of it.
ALTER TABLE snapshots ADD COLUMN alias text;
CREATE UNIQUE INDEX snapshots_aliased ON snapshots (organization_id, alias) WHERE alias IS NOT NULL;

ALTER TABLE secrets
    ADD COLUMN version  integer NOT NULL DEFAULT 1,
    ADD COLUMN metadata jsonb NOT NULL DEFAULT '{}';

ALTER TABLE build_logs
    ADD COLUMN created_at timestamptz NOT NULL DEFAULT now(),
    ADD COLUMN lines      integer GENERATED ALWAYS AS (length(text) - length(replace(text, E'\n', ''))) STORED;
CREATE INDEX builds_of_template ON builds (organization_id, split_part(template, ':', 1), id);

-- A build that has an id before it has its steps.
CREATE TABLE build_drafts (
    id              text COLLATE "C" PRIMARY KEY,
    organization_id uuid NOT NULL REFERENCES organizations,
    name            text NOT NULL,
    tags            text[] NOT NULL,
    resources       jsonb NOT NULL,
    created_at      timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX build_drafts_of_template ON build_drafts (organization_id, name);

-- An upload under a key that its client chose before it sent it.
CREATE TABLE build_uploads (
    id              uuid PRIMARY KEY,
    organization_id uuid NOT NULL REFERENCES organizations,
    key             text NOT NULL,
    digest          text,
    asked_at        timestamptz NOT NULL DEFAULT now(),
    UNIQUE (organization_id, key)
);
