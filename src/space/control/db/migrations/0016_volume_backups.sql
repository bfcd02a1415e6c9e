ALTER TABLE volumes
    -- When its writer's copy was last looked at for changes. After a long save it lies in the future.
    ADD COLUMN checked_at timestamptz NOT NULL DEFAULT now(),
    -- The worker's note of what that copy held at its last save.
    ADD COLUMN mark text NOT NULL DEFAULT '';
