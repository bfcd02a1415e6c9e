UPDATE sandboxes SET name = NULL WHERE name = '';

-- Of a project's sandboxes that share a name, the newest keeps it. The others get the end of their id after it.
-- That could be yet another sandbox's name, hence the loop.
DO $$ BEGIN
    LOOP
        UPDATE sandboxes SET name = name || '-' || right(id, 12)
        WHERE id IN (
            SELECT id FROM (
                SELECT id, row_number() OVER (PARTITION BY project_id, name ORDER BY id DESC) AS place
                FROM sandboxes WHERE name IS NOT NULL AND desired_state <> 'deleted' AND state <> 'deleted'
            ) AS named WHERE place > 1
        );
        EXIT WHEN NOT FOUND;
    END LOOP;
END $$;

-- A name is free from the moment that its sandbox's deletion is requested.
CREATE UNIQUE INDEX sandboxes_named ON sandboxes (project_id, name)
    WHERE name IS NOT NULL AND desired_state <> 'deleted' AND state <> 'deleted';
-- For a lookup, which also finds a sandbox whose deletion has failed.
CREATE INDEX sandboxes_by_name ON sandboxes (project_id, name) WHERE name IS NOT NULL AND state <> 'deleted';
