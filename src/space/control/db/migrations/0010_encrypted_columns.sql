-- The api encrypts the rows, since the database has no keys. What queries read of them gets its own column.
ALTER TABLE templates ADD COLUMN min_disk_mib bigint NOT NULL DEFAULT 0;
UPDATE templates SET min_disk_mib = (manifest ->> 'min_disk_mib')::bigint;

ALTER TABLE build_logs ALTER COLUMN lines DROP EXPRESSION;
ALTER TABLE build_logs ALTER COLUMN text TYPE jsonb USING jsonb_build_array(text);
