DROP INDEX operations_of_sandbox;
CREATE INDEX operations_of_sandbox ON operations (sandbox_id, id);
CREATE INDEX operations_listed ON operations (organization_id, id);
CREATE INDEX operations_of_kind ON operations (organization_id, kind, id);

-- Each sandbox that was made from another. No foreign keys: a deleted one still joins its relatives.
CREATE TABLE descents (
    sandbox_id    text COLLATE "C" PRIMARY KEY,
    parent_id     text COLLATE "C" NOT NULL,
    -- Null for a fork.
    checkpoint_id text COLLATE "C",
    -- The family's first, which has no row here.
    root_id       text COLLATE "C" NOT NULL
);
CREATE INDEX descents_of_root ON descents (root_id, sandbox_id);
CREATE INDEX descents_of_parent ON descents (parent_id);

CREATE FUNCTION note_descent() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO descents
    SELECT NEW.sandbox_id, snapshots.sandbox_id, CASE WHEN NOT NEW.arguments ? 'forked_from' THEN id END,
        coalesce(root_id, snapshots.sandbox_id)
    FROM snapshots LEFT JOIN descents USING (sandbox_id) WHERE id = NEW.snapshot_id;
    RETURN NULL;
END $$;
CREATE TRIGGER descended AFTER INSERT ON operations
    FOR EACH ROW WHEN (NEW.kind = 'create_sandbox' AND NEW.snapshot_id IS NOT NULL) EXECUTE FUNCTION note_descent();

-- As far back as the operations go.
WITH RECURSIVE known AS (
    SELECT operations.sandbox_id, coalesce(arguments ->> 'forked_from', snapshots.sandbox_id) AS parent_id,
        CASE WHEN NOT arguments ? 'forked_from' THEN snapshot_id END AS checkpoint_id
    FROM operations LEFT JOIN snapshots ON snapshots.id = snapshot_id
    WHERE kind = 'create_sandbox' AND (arguments ? 'forked_from' OR snapshots.id IS NOT NULL)
), rooted AS (
    SELECT *, parent_id AS root_id FROM known
    WHERE NOT EXISTS (SELECT FROM known AS elder WHERE elder.sandbox_id = known.parent_id)
    UNION ALL
    SELECT known.*, root_id FROM known JOIN rooted ON known.parent_id = rooted.sandbox_id
)
INSERT INTO descents SELECT * FROM rooted;
