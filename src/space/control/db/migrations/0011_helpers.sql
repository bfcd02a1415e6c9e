-- The build or the volume that Space made it for. Null for a user's own.
ALTER TABLE sandboxes ADD COLUMN helper_for text COLLATE "C";
CREATE INDEX sandboxes_helping ON sandboxes (helper_for) WHERE helper_for IS NOT NULL;

-- Helpers were marked in their metadata. A user's sandbox that only has the same key keeps it.
UPDATE sandboxes SET helper_for = builds.id, metadata = '{}' FROM builds
WHERE metadata = jsonb_build_object('template_build', builds.id)
  AND builds.organization_id = sandboxes.organization_id
  AND name IS NULL AND e2b IS NULL AND ends_at IS NOT NULL AND idle_policy -> 'stages' = '[]';

UPDATE sandboxes SET helper_for = mounts -> 0 ->> 'volume_id', metadata = '{}'
WHERE metadata = jsonb_build_object('volume_caretaker', mounts -> 0 ->> 'volume_id')
  AND mounts -> 0 ->> 'path' = '/volume'
  AND name IS NULL AND e2b IS NULL AND idle_policy -> 'stages' @> '[{"after_s": 5, "action": "delete"}]';
