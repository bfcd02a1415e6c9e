-- No foreign key to the sandbox: a named snapshot outlives it.
CREATE TABLE snapshots (
    id              text COLLATE "C" PRIMARY KEY,
    organization_id uuid NOT NULL REFERENCES organizations,
    sandbox_id      text COLLATE "C" NOT NULL,
    -- The kind of operation that made it. Only a checkpoint has a name.
    made_by         text NOT NULL,
    name            text,
    state           text NOT NULL,
    -- What a sandbox that is created from it inherits.
    template        text NOT NULL,
    template_digest text NOT NULL REFERENCES templates,
    runtime         text NOT NULL,
    isolation       text NOT NULL,
    environment     text NOT NULL,
    requested       jsonb NOT NULL,
    vcpu            integer NOT NULL,
    memory_mib      integer NOT NULL,
    disk_mib        integer NOT NULL,
    env             jsonb NOT NULL,
    -- Of its manifest in the object store. A fork's is never stored.
    digest          text,
    size_bytes      bigint,
    created_at      timestamptz NOT NULL DEFAULT now()
);
CREATE UNIQUE INDEX snapshots_named ON snapshots (sandbox_id, name) WHERE state <> 'deleted';
CREATE INDEX snapshots_listed ON snapshots (organization_id, id);

ALTER TABLE sandboxes
    -- The last that it was saved in or restored from. A suspended sandbox is that snapshot.
    ADD COLUMN snapshot_id  text COLLATE "C" REFERENCES snapshots ON DELETE SET NULL,
    -- Null means the default.
    ADD COLUMN idle_policy  jsonb,
    ADD COLUMN ends_at      timestamptz,
    ADD COLUMN accessed_at  timestamptz NOT NULL DEFAULT now(),
    ADD COLUMN commanded_at timestamptz NOT NULL DEFAULT now(),
    -- Nothing is due before this. Activity only postpones, so it need not move it.
    ADD COLUMN review_at    timestamptz DEFAULT now();
UPDATE sandboxes SET idle_policy = jsonb_build_object(
    'version', 1,
    'wake_on', '["access"]'::jsonb,
    'stages', jsonb_build_array(jsonb_build_object('source', 'access', 'after_s', idle_timeout_s, 'action', 'suspend'))
) WHERE idle_timeout_s IS NOT NULL;
ALTER TABLE sandboxes DROP COLUMN idle_timeout_s;
CREATE INDEX sandboxes_reviewed ON sandboxes (review_at) WHERE state <> 'deleted';
CREATE INDEX sandboxes_saved ON sandboxes (snapshot_id) WHERE snapshot_id IS NOT NULL;
DROP INDEX sandboxes_running;
CREATE INDEX sandboxes_with_machine ON sandboxes (id) WHERE state IN ('running', 'paused');

ALTER TABLE operations
    ADD COLUMN arguments   jsonb NOT NULL DEFAULT '{}',
    -- The sandbox's state when the operation was first taken up.
    ADD COLUMN from_state  text,
    -- The one that it makes or needs, which is kept for as long as the operation is unfinished.
    ADD COLUMN snapshot_id text COLLATE "C",
    -- The fork that it is part of, or the first operation of its batch.
    ADD COLUMN batch_id    text COLLATE "C";
CREATE INDEX operations_of_batch ON operations (batch_id) WHERE batch_id IS NOT NULL;
CREATE INDEX operations_with_snapshot ON operations (snapshot_id) WHERE completed_at IS NULL;

-- A fork's processes keep the ids that they had in the parent, and get sessions of their own.
ALTER TABLE sessions ADD COLUMN inherited_id text COLLATE "C";
CREATE UNIQUE INDEX sessions_inherited ON sessions (sandbox_id, inherited_id) WHERE inherited_id IS NOT NULL;

-- The nil UUID stands for every organization.
ALTER TABLE template_tags DROP CONSTRAINT template_tags_name_digest_fkey, DROP CONSTRAINT template_tags_pkey,
    ADD COLUMN organization_id uuid NOT NULL DEFAULT '00000000-0000-0000-0000-000000000000',
    ADD PRIMARY KEY (name, tag, organization_id);
ALTER TABLE template_names DROP CONSTRAINT template_names_pkey,
    ADD COLUMN organization_id uuid NOT NULL DEFAULT '00000000-0000-0000-0000-000000000000',
    ADD PRIMARY KEY (name, digest, organization_id);
ALTER TABLE template_tags ADD FOREIGN KEY (name, digest, organization_id) REFERENCES template_names;

CREATE TABLE lifecycle_events (
    id              bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- Given after the commit, by one numberer at a time, so that a follower misses none.
    sequence        bigint,
    organization_id uuid NOT NULL,
    sandbox_id      text COLLATE "C" NOT NULL,
    operation_id    text COLLATE "C",
    event_type      text NOT NULL,
    event           jsonb NOT NULL,
    created_at      timestamptz NOT NULL DEFAULT now()
);
CREATE SEQUENCE lifecycle_sequence;
CREATE INDEX lifecycle_events_unnumbered ON lifecycle_events (id) WHERE sequence IS NULL;
CREATE INDEX lifecycle_events_of_organization ON lifecycle_events (organization_id, sequence)
    WHERE sequence IS NOT NULL;
CREATE INDEX lifecycle_events_of_sandbox ON lifecycle_events (sandbox_id, sequence) WHERE sequence IS NOT NULL;

-- Triggers, so that no change can go unreported.
CREATE FUNCTION report_state() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO lifecycle_events (organization_id, sandbox_id, event_type, event)
    VALUES (NEW.organization_id, NEW.id, 'sandbox.' || NEW.state, jsonb_build_object(
        'state', NEW.state, 'reason', CASE WHEN NEW.state IN ('stopped', 'failed') THEN NEW.failure END
    ));
    RETURN NULL;
END $$;
CREATE TRIGGER created AFTER INSERT ON sandboxes FOR EACH ROW EXECUTE FUNCTION report_state();
CREATE TRIGGER moved AFTER UPDATE OF state ON sandboxes
    FOR EACH ROW WHEN (OLD.state <> NEW.state) EXECUTE FUNCTION report_state();

CREATE FUNCTION report_completion() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO lifecycle_events (organization_id, sandbox_id, operation_id, event_type, event)
    VALUES (NEW.organization_id, NEW.sandbox_id, NEW.id, 'operation.completed', jsonb_build_object(
        'kind', NEW.kind, 'state', NEW.state, 'reason', coalesce(NEW.error ->> 'message', NEW.arguments ->> 'cause')
    ));
    RETURN NULL;
END $$;
CREATE TRIGGER completed AFTER UPDATE OF completed_at ON operations
    FOR EACH ROW EXECUTE FUNCTION report_completion();
