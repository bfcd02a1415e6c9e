-- The only ones that a secret may go in. `bound_by` chose them too.
ALTER TABLE secrets ADD COLUMN query_parameters text[] NOT NULL DEFAULT '{}';
