-- An encrypted SavedDockerfile. Null for a build from another source.
ALTER TABLE builds ADD COLUMN dockerfile jsonb;
