-- What a watch or a port session is for. The id's prefix tells a session's kind.
ALTER TABLE sessions ADD COLUMN arguments jsonb NOT NULL DEFAULT '{}';

CREATE TABLE ports (
    sandbox_id text COLLATE "C" NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    port       integer NOT NULL,
    is_public  boolean NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (sandbox_id, port)
);

CREATE TABLE port_tokens (
    fingerprint bytea PRIMARY KEY,
    sandbox_id  text COLLATE "C" NOT NULL,
    port        integer NOT NULL,
    created_at  timestamptz NOT NULL DEFAULT clock_timestamp(),
    FOREIGN KEY (sandbox_id, port) REFERENCES ports ON DELETE CASCADE
);
CREATE INDEX port_tokens_of_port ON port_tokens (sandbox_id, port);

CREATE TABLE volumes (
    id              text COLLATE "C" PRIMARY KEY,
    organization_id uuid NOT NULL REFERENCES organizations,
    -- Null once it is deleted. The row stays until its data has gone.
    name            text COLLATE "C",
    size_mib        integer NOT NULL,
    writer_id       text COLLATE "C" REFERENCES sandboxes ON DELETE SET NULL,
    -- Null until it is first saved.
    stored_bytes    bigint,
    saved_at        timestamptz,
    -- Why its last writer's changes were not saved.
    failure         text,
    created_at      timestamptz NOT NULL DEFAULT now(),
    UNIQUE (organization_id, name)
);
CREATE INDEX volumes_of_writer ON volumes (writer_id) WHERE writer_id IS NOT NULL;
CREATE INDEX volumes_deleted ON volumes (id) WHERE name IS NULL;

ALTER TABLE sandboxes ADD COLUMN mounts jsonb NOT NULL DEFAULT '[]';
ALTER TABLE snapshots ADD COLUMN mounts jsonb NOT NULL DEFAULT '[]';

ALTER TABLE template_names ADD COLUMN created_at timestamptz NOT NULL DEFAULT now();
CREATE INDEX template_names_of_digest ON template_names (digest);
ALTER TABLE templates
    -- False once its files have been removed. Deleted sandboxes still name the row.
    ADD COLUMN is_held boolean NOT NULL DEFAULT true,
    -- When a build last made or used it.
    ADD COLUMN used_at timestamptz NOT NULL DEFAULT now();

CREATE TABLE builds (
    id              text COLLATE "C" PRIMARY KEY,
    organization_id uuid NOT NULL REFERENCES organizations,
    template        text NOT NULL,
    is_stock        boolean NOT NULL,
    state           text NOT NULL,
    digest          text,
    error           jsonb,
    created_at      timestamptz NOT NULL DEFAULT now(),
    -- Its server moves this on. A build whose server has gone is failed.
    alive_at        timestamptz NOT NULL DEFAULT now(),
    completed_at    timestamptz
);
CREATE INDEX builds_listed ON builds (organization_id, id);
CREATE INDEX builds_unfinished ON builds (organization_id) WHERE completed_at IS NULL;

CREATE TABLE build_logs (
    build_id text COLLATE "C" NOT NULL REFERENCES builds ON DELETE CASCADE,
    sequence integer NOT NULL,
    text     text NOT NULL,
    PRIMARY KEY (build_id, sequence)
);

-- What a step led to: a snapshot of the build's sandbox, or a template.
CREATE TABLE build_cache (
    organization_id uuid NOT NULL,
    key             text NOT NULL,
    snapshot_id     text COLLATE "C" REFERENCES snapshots ON DELETE CASCADE,
    digest          text REFERENCES templates,
    used_at         timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (organization_id, key)
);
CREATE INDEX build_cache_of_snapshot ON build_cache (snapshot_id);
CREATE INDEX build_cache_of_digest ON build_cache (digest);
