CREATE TABLE nodes (
    name          text COLLATE "C" PRIMARY KEY,
    -- Its certificates name this. Another voids them all.
    ticket        text NOT NULL,
    -- The next three are null until it has joined.
    address       text,
    incarnation   text,
    description   jsonb,
    -- Why it gets no new sandboxes, if that is not the operator's choice.
    problem       text,
    capacity_mib  integer NOT NULL DEFAULT 0,
    committed_mib integer NOT NULL DEFAULT 0,
    heard_at      timestamptz,
    -- By then it has frozen its machines, unless it is heard from again.
    expires_at    timestamptz,
    is_lost       boolean NOT NULL DEFAULT false,
    is_fenced     boolean NOT NULL DEFAULT true,
    is_cordoned   boolean NOT NULL DEFAULT false,
    is_draining   boolean NOT NULL DEFAULT false,
    -- `space down` is waiting there.
    is_leaving    boolean NOT NULL DEFAULT false,
    created_at    timestamptz NOT NULL DEFAULT now()
);

ALTER TABLE sandboxes
    -- The only node on which a machine of it may run. It is set before one starts, and cleared only when
    -- that node has removed the machine, or is lost.
    ADD COLUMN node        text COLLATE "C",
    ADD COLUMN pod         text COLLATE "C",
    -- Its state when its node was lost, to which it returns if the node does.
    ADD COLUMN frozen_from text,
    -- It was stopped, and its last snapshot is all that is within reach.
    ADD COLUMN was_lost    boolean NOT NULL DEFAULT false;
UPDATE sandboxes SET node = 'local' WHERE state <> 'deleted';
CREATE INDEX sandboxes_of_node ON sandboxes (node) WHERE node IS NOT NULL AND state <> 'deleted';
CREATE INDEX sandboxes_with_spare_pod ON sandboxes (id)
    WHERE pod IS NOT NULL AND state IN ('suspended', 'stopped', 'failed', 'deleted');

-- Those that may have it in their caches. Unless it is stored, the last is the one that has it.
ALTER TABLE snapshots ADD COLUMN nodes text[] NOT NULL DEFAULT '{}';
UPDATE snapshots SET nodes = '{local}';

ALTER TABLE api_keys ADD COLUMN is_operator boolean NOT NULL DEFAULT false;

-- The last batch of each gateway process that is in egress_events.
CREATE TABLE egress_batches (
    source     text PRIMARY KEY,
    number     bigint NOT NULL,
    written_at timestamptz NOT NULL DEFAULT now()
);

-- Work that one api does for all.
CREATE TABLE duties (
    name       text PRIMARY KEY,
    holder     uuid NOT NULL,
    expires_at timestamptz NOT NULL
);

-- Whether one of a host's own templates has been put where every node can fetch it.
ALTER TABLE templates ADD COLUMN is_stored boolean NOT NULL DEFAULT false;
