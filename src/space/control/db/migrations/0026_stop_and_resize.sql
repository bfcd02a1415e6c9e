-- Set from the end of a stop until the sandbox next runs, fails or is deleted.
ALTER TABLE sandboxes ADD COLUMN was_stopped_on_request boolean NOT NULL DEFAULT false;

-- An update that asks for a larger size counts towards quotas, as a start does.
DROP INDEX operations_starting;
CREATE INDEX operations_starting ON operations (organization_id)
    WHERE completed_at IS NULL AND kind IN ('update_sandbox', 'wake_sandbox', 'start_sandbox', 'rollback_sandbox');

-- It holds its memory until the stop has ended, as it does in a suspend.
CREATE OR REPLACE FUNCTION is_metered(state text) RETURNS boolean LANGUAGE sql IMMUTABLE
    AS $$ SELECT state IN ('running', 'pausing', 'paused', 'resuming', 'suspending', 'stopping') $$;
