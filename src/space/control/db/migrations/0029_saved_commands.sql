-- What a guest reported of its commands before a pause, a suspend, a stop or a rollback.
CREATE TABLE saved_commands (
    sandbox_id text COLLATE "C" NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    process_id text COLLATE "C" NOT NULL,
    saved_at   timestamptz NOT NULL,
    ended_at   timestamptz,
    -- Whether it, or a process that it left, could still print at the sandbox's last save.
    is_open    boolean NOT NULL,
    -- Both are encrypted.
    entry      jsonb NOT NULL,
    output     jsonb NOT NULL,
    -- They begin with their key's id. The hourly search for an earlier key reads these, and not every whole value.
    entry_start  text GENERATED ALWAYS AS (left(entry #>> '{}', 32)) STORED,
    output_start text GENERATED ALWAYS AS (left(output #>> '{}', 32)) STORED,
    PRIMARY KEY (sandbox_id, process_id)
);
