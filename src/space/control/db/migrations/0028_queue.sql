-- Operations that wait for room. The API server that has an operation's lease writes its row.
CREATE TABLE waiters (
    operation_id text COLLATE "C" PRIMARY KEY REFERENCES operations ON DELETE CASCADE,
    generation   bigint NOT NULL,
    is_wake      boolean NOT NULL,
    runtime      text NOT NULL,
    isolation    text NOT NULL,
    memory_mib   integer NOT NULL,
    node         text,
    reason       text NOT NULL,
    is_starting  boolean NOT NULL,
    blocked_at   timestamptz,
    ends_at      timestamptz NOT NULL
);

CREATE TABLE queue_turns (
    organization_id uuid PRIMARY KEY REFERENCES organizations ON DELETE CASCADE,
    -- When one of its waiters last started, and how long those that have given up since were blocked.
    served_at       timestamptz,
    blocked_s       double precision NOT NULL
);
