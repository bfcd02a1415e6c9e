-- Each row is an invitation, or a member's certificate with all its renewals.
CREATE TABLE cluster_certificates (
    id         text COLLATE "C" PRIMARY KEY,
    -- The node whose ticket it has, until it is revoked.
    node       text COLLATE "C" REFERENCES nodes ON DELETE CASCADE,
    -- Of the one that its holder last showed. Null if that is not known yet.
    authority  text,
    created_at timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz NOT NULL,
    revoked_at timestamptz
);
CREATE INDEX cluster_certificates_of_node ON cluster_certificates (node);

-- An authority counts only if it is in an api's keys/cluster.pem, so a row here cannot make one trusted.
CREATE TABLE cluster_authorities (
    id         text PRIMARY KEY,
    signs_from timestamptz NOT NULL,
    retired_at timestamptz
);

-- What an existing cluster may have given out, with the longest life that each can have.
INSERT INTO cluster_certificates (id, node, created_at, expires_at)
SELECT concat_ws('_', CASE WHEN address IS NULL THEN 'invited' ELSE 'worker' END, name, ticket),
       name, created_at, now() + CASE WHEN address IS NULL THEN interval '1 day' ELSE interval '365 days' END
FROM nodes;
INSERT INTO cluster_certificates (id, expires_at)
SELECT id, now() + life
FROM (VALUES ('controller_any_none', interval '365 days'), ('data-plane_any_none', interval '3650 days')) AS shared (id, life)
WHERE EXISTS (SELECT FROM nodes);
