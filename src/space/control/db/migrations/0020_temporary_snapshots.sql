ALTER TABLE snapshots
    -- It is deleted once its sandbox is.
    ADD COLUMN is_temporary boolean NOT NULL DEFAULT false;
