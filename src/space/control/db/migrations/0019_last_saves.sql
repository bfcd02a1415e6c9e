-- The number of its last save. An earlier one in the object store is refused.
ALTER TABLE volumes ADD COLUMN last_save bigint NOT NULL DEFAULT 0;
