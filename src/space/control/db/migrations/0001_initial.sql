CREATE TABLE organizations (
    id         uuid PRIMARY KEY,
    name       text NOT NULL UNIQUE,
    created_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE projects (
    id              uuid PRIMARY KEY,
    organization_id uuid NOT NULL REFERENCES organizations,
    name            text NOT NULL,
    created_at      timestamptz NOT NULL DEFAULT now(),
    UNIQUE (organization_id, name)
);

CREATE TABLE api_keys (
    id          uuid PRIMARY KEY,
    project_id  uuid NOT NULL REFERENCES projects,
    name        text NOT NULL,
    fingerprint bytea NOT NULL UNIQUE,
    created_at  timestamptz NOT NULL DEFAULT now(),
    UNIQUE (project_id, name)
);

CREATE TABLE templates (
    digest     text PRIMARY KEY,
    manifest   jsonb NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);

-- Every digest that a name has had, so that NAME@DIGEST still resolves after a tag moves.
CREATE TABLE template_names (
    name   text NOT NULL,
    digest text NOT NULL REFERENCES templates,
    PRIMARY KEY (name, digest)
);

CREATE TABLE template_tags (
    name   text NOT NULL,
    tag    text NOT NULL,
    digest text NOT NULL,
    PRIMARY KEY (name, tag),
    FOREIGN KEY (name, digest) REFERENCES template_names
);

-- Ids end in a UUIDv7, so in byte order they are also in order of creation.
CREATE TABLE sandboxes (
    id               text COLLATE "C" PRIMARY KEY,
    organization_id  uuid NOT NULL REFERENCES organizations,
    project_id       uuid NOT NULL REFERENCES projects,
    name             text,
    template         text NOT NULL,
    template_digest  text NOT NULL REFERENCES templates,
    runtime          text NOT NULL,
    isolation        text NOT NULL,
    environment      text NOT NULL,
    requested        jsonb NOT NULL,
    vcpu             integer NOT NULL,
    memory_mib       integer NOT NULL,
    disk_mib         integer NOT NULL,
    env              jsonb NOT NULL,
    metadata         jsonb NOT NULL,
    idle_timeout_s   integer,
    desired_state    text NOT NULL,
    state            text NOT NULL,
    failure          text,
    -- A controller takes the lease and a new generation together; only that generation may finish.
    generation       bigint NOT NULL,
    lease_expires_at timestamptz,
    created_at       timestamptz NOT NULL DEFAULT now(),
    updated_at       timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX sandboxes_listed ON sandboxes (organization_id, id) WHERE state <> 'deleted';
CREATE INDEX sandboxes_running ON sandboxes (id) WHERE state = 'running';
CREATE INDEX sandboxes_deleted ON sandboxes (updated_at) WHERE state = 'deleted';

CREATE TABLE operations (
    id              text COLLATE "C" PRIMARY KEY,
    position        bigint GENERATED ALWAYS AS IDENTITY,
    organization_id uuid NOT NULL,
    sandbox_id      text COLLATE "C" NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    kind            text NOT NULL,
    state           text NOT NULL,
    result          jsonb,
    error           jsonb,
    created_at      timestamptz NOT NULL DEFAULT now(),
    started_at      timestamptz,
    completed_at    timestamptz
);
CREATE INDEX operations_of_sandbox ON operations (sandbox_id);
CREATE INDEX operations_unfinished ON operations (sandbox_id, position) WHERE completed_at IS NULL;

CREATE TABLE idempotency_keys (
    organization_id uuid NOT NULL,
    route           text NOT NULL,
    key             text NOT NULL,
    request_digest  text NOT NULL,
    -- The operation or session that the first request made.
    resource_id     text NOT NULL,
    expires_at      timestamptz NOT NULL,
    PRIMARY KEY (organization_id, route, key)
);
CREATE INDEX idempotency_keys_expiry ON idempotency_keys (expires_at);
CREATE INDEX idempotency_keys_resource ON idempotency_keys (resource_id);

CREATE TABLE sessions (
    id         text COLLATE "C" PRIMARY KEY,
    sandbox_id text COLLATE "C" NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    state      text NOT NULL,
    -- Only until the process starts: its variables may be secrets.
    command    jsonb,
    created_at timestamptz NOT NULL DEFAULT now(),
    updated_at timestamptz NOT NULL DEFAULT now(),
    -- Null while the process runs, however long that is.
    expires_at timestamptz
);
CREATE INDEX sessions_of_sandbox ON sessions (sandbox_id);
CREATE INDEX sessions_expiry ON sessions (expires_at);

CREATE TABLE attachment_tokens (
    fingerprint bytea PRIMARY KEY,
    session_id  text COLLATE "C" NOT NULL REFERENCES sessions ON DELETE CASCADE,
    expires_at  timestamptz NOT NULL
);
CREATE INDEX attachment_tokens_of_session ON attachment_tokens (session_id);
