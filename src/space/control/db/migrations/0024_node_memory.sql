-- Null for a worker that does not measure it.
ALTER TABLE nodes ADD COLUMN used_mib integer;
