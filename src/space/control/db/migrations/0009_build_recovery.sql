ALTER TABLE builds
    -- The key of an advisory lock that the api which runs it holds for as long as it lives.
    ADD COLUMN runner     bigint,
    -- Whether its sandboxes have been told to go, and the creates that wait for it are being served.
    ADD COLUMN is_cleared boolean NOT NULL DEFAULT false;
UPDATE builds SET is_cleared = true WHERE completed_at IS NOT NULL;
CREATE INDEX builds_uncleared ON builds (id) WHERE NOT is_cleared;
