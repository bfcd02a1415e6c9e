-- The one in force, be it the request's or the template's. Null means no network.
ALTER TABLE sandboxes ADD COLUMN network_policy jsonb;

-- Orders what is sent to the gateway.
CREATE SEQUENCE grant_revisions;

CREATE TABLE secrets (
    id                    uuid PRIMARY KEY,
    organization_id       uuid NOT NULL REFERENCES organizations,
    -- With neither of the next two, it is the whole organization's.
    project_id            uuid REFERENCES projects,
    sandbox_id            text COLLATE "C" REFERENCES sandboxes ON DELETE CASCADE,
    name                  text COLLATE "C" NOT NULL,
    key_id                text NOT NULL,
    sealed                bytea NOT NULL,
    rate_limit_per_minute integer,
    created_at            timestamptz NOT NULL DEFAULT now(),
    updated_at            timestamptz NOT NULL DEFAULT now()
);
CREATE UNIQUE INDEX secrets_named
    ON secrets (organization_id, name, coalesce(sandbox_id, project_id::text, ''));
CREATE INDEX secrets_of_sandbox ON secrets (sandbox_id) WHERE sandbox_id IS NOT NULL;

-- No foreign key: the record of what a sandbox did outlives it.
CREATE TABLE egress_events (
    id              bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    organization_id uuid NOT NULL,
    sandbox_id      text COLLATE "C" NOT NULL,
    at              timestamptz NOT NULL,
    count           integer NOT NULL,
    is_allowed      boolean NOT NULL,
    event           jsonb NOT NULL
);
CREATE INDEX egress_events_of_organization ON egress_events (organization_id, id);
CREATE INDEX egress_events_of_sandbox ON egress_events (sandbox_id, id);
CREATE INDEX egress_events_age ON egress_events USING brin (at);
