-- Objects in the store that may be in plaintext, or under an earlier key.
CREATE TABLE reencryptions (
    -- A snapshot's or a volume's id, or a template's digest.
    name         text COLLATE "C" PRIMARY KEY,
    -- The key that it is to be put under. An api that does not have that key yet leaves the row alone.
    key_id       text,
    -- Only while this holds is a volume read from plaintext.
    is_plaintext boolean NOT NULL DEFAULT false,
    due_at       timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX reencryptions_due ON reencryptions (due_at, name DESC);

-- Each key for which that table has been filled.
CREATE TABLE seen_keys (key_id text PRIMARY KEY);

INSERT INTO reencryptions (name, is_plaintext)
SELECT id, true FROM snapshots WHERE made_by <> 'fork_sandbox'
UNION ALL SELECT id, true FROM volumes
UNION ALL SELECT digest COLLATE "C", true FROM templates WHERE is_held AND digest NOT IN (
    SELECT digest FROM template_names WHERE organization_id = '00000000-0000-0000-0000-000000000000'
);
