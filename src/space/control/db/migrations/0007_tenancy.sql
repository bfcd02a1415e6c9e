ALTER TABLE organizations
    -- Null once it is deleted. The row stays for what still names it.
    ALTER COLUMN name DROP NOT NULL,
    -- By the names of space.model.tenancy.Quota. One that is missing is no limit.
    ADD COLUMN quotas              jsonb NOT NULL DEFAULT '{}',
    -- Null means the setting's.
    ADD COLUMN requests_per_second integer;
ALTER TABLE projects ALTER COLUMN name DROP NOT NULL;

ALTER TABLE api_keys
    ADD COLUMN role       text NOT NULL DEFAULT 'admin',
    ADD COLUMN expires_at timestamptz;

-- Revoking a key deletes its row, and so the tokens that it got.
ALTER TABLE attachment_tokens ADD COLUMN key_id uuid REFERENCES api_keys ON DELETE CASCADE;
ALTER TABLE port_tokens ADD COLUMN key_id uuid REFERENCES api_keys ON DELETE CASCADE;

-- Until now there was only the installation's own key.
UPDATE attachment_tokens SET key_id = (SELECT id FROM api_keys WHERE name = 'local' ORDER BY id LIMIT 1);
UPDATE port_tokens SET key_id = (SELECT id FROM api_keys WHERE name = 'local' ORDER BY id LIMIT 1);

-- The keys that have got a sandbox's E2B access token, and so can sign its URLs.
CREATE TABLE url_signers (
    sandbox_id text COLLATE "C" REFERENCES sandboxes ON DELETE CASCADE,
    key_id     uuid REFERENCES api_keys ON DELETE CASCADE,
    PRIMARY KEY (sandbox_id, key_id)
);
CREATE INDEX url_signers_of_key ON url_signers (key_id);

-- Sign-in codes, and the console's tokens that they are exchanged for. The prefix, which is hashed too, tells them apart.
CREATE TABLE sign_ins (
    fingerprint bytea PRIMARY KEY,
    key_id      uuid NOT NULL REFERENCES api_keys ON DELETE CASCADE,
    expires_at  timestamptz NOT NULL
);
CREATE INDEX sign_ins_of_key ON sign_ins (key_id);

-- No foreign keys: the record outlives what it names.
CREATE TABLE audit_events (
    id              uuid PRIMARY KEY,
    organization_id uuid NOT NULL,
    at              timestamptz NOT NULL,
    event           jsonb NOT NULL
);
CREATE INDEX audit_events_of_organization ON audit_events (organization_id, id);
CREATE INDEX audit_events_age ON audit_events USING brin (at);

-- Each time that a sandbox had a machine.
CREATE TABLE usage_spans (
    organization_id uuid NOT NULL,
    sandbox_id      text COLLATE "C" NOT NULL,
    vcpu            integer NOT NULL,
    memory_mib      integer NOT NULL,
    began_at        timestamptz NOT NULL DEFAULT now(),
    ended_at        timestamptz NOT NULL DEFAULT 'infinity'
);
CREATE INDEX usage_spans_of_sandbox ON usage_spans (sandbox_id);
CREATE INDEX usage_spans_of_organization ON usage_spans (organization_id, ended_at);

CREATE FUNCTION is_metered(state text) RETURNS boolean LANGUAGE sql IMMUTABLE
    AS $$ SELECT state IN ('running', 'pausing', 'paused', 'resuming', 'suspending') $$;
CREATE FUNCTION meter() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF is_metered(NEW.state) THEN
        INSERT INTO usage_spans VALUES (NEW.organization_id, NEW.id, NEW.vcpu, NEW.memory_mib);
    ELSE
        UPDATE usage_spans SET ended_at = greatest(began_at, now()) WHERE sandbox_id = NEW.id AND ended_at = 'infinity';
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER metered AFTER UPDATE OF state ON sandboxes
    FOR EACH ROW WHEN (is_metered(OLD.state) <> is_metered(NEW.state)) EXECUTE FUNCTION meter();
INSERT INTO usage_spans SELECT organization_id, id, vcpu, memory_mib FROM sandboxes WHERE is_metered(state);

-- Beside those of the settings.
CREATE TABLE pools (
    id              uuid PRIMARY KEY,
    -- Whose name for a template it is.
    organization_id uuid NOT NULL REFERENCES organizations,
    setting         jsonb NOT NULL
);

CREATE TABLE egress_profiles (
    name  text COLLATE "C" PRIMARY KEY,
    allow jsonb NOT NULL
);
