-- The directories of the host that a sandbox has live. A snapshot passes them on.
ALTER TABLE sandboxes ADD COLUMN host_mounts jsonb NOT NULL DEFAULT '[]';
ALTER TABLE snapshots ADD COLUMN host_mounts jsonb NOT NULL DEFAULT '[]';
