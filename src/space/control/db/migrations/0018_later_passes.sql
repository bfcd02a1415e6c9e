-- When something last may have encrypted under another key. Null once every object has been listed after that.
ALTER TABLE seen_keys ADD COLUMN other_key_used_at timestamptz;

-- How often it has been listed again. A worker's answer counts only for the pass that asked.
ALTER TABLE reencryptions ADD COLUMN pass integer NOT NULL DEFAULT 0;
