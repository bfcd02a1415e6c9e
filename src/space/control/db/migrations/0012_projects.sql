-- What outlives its sandbox's row needs its own record of the project.
ALTER TABLE snapshots ADD COLUMN project_id uuid REFERENCES projects;
ALTER TABLE volumes ADD COLUMN project_id uuid REFERENCES projects;
ALTER TABLE idempotency_keys ADD COLUMN project_id uuid;
-- In these two, null means that it is not known, and only admins see the row.
ALTER TABLE egress_events ADD COLUMN project_id uuid;
ALTER TABLE usage_spans ADD COLUMN project_id uuid;

CREATE TEMPORARY TABLE first_projects ON COMMIT DROP AS
SELECT DISTINCT ON (organization_id) organization_id, id AS project_id,
    count(*) OVER (PARTITION BY organization_id) = 1 AS is_only
FROM projects ORDER BY organization_id, name IS DISTINCT FROM 'default', id;

-- The audit trail still knows who created a sandbox whose row has gone.
CREATE TEMPORARY TABLE owners ON COMMIT DROP AS
SELECT DISTINCT ON (sandbox_id) sandbox_id, project_id FROM (
    SELECT id AS sandbox_id, project_id, 1 AS rank FROM sandboxes
    UNION ALL
    SELECT event ->> 'subject', projects.id, 2 FROM audit_events JOIN projects USING (organization_id)
    WHERE event ->> 'action' = 'create_sandbox' AND name = split_part(event ->> 'actor', '/', 2)
) AS found JOIN projects ON projects.id = project_id
WHERE name IS NOT NULL ORDER BY sandbox_id, rank;
CREATE INDEX ON owners (sandbox_id);
CREATE INDEX ON first_projects (organization_id);

UPDATE snapshots SET project_id = coalesce(
    (SELECT project_id FROM owners WHERE sandbox_id = snapshots.sandbox_id),
    (SELECT project_id FROM first_projects WHERE organization_id = snapshots.organization_id)
);
UPDATE egress_events SET project_id = coalesce(
    (SELECT project_id FROM first_projects WHERE organization_id = egress_events.organization_id AND is_only),
    (SELECT project_id FROM owners WHERE sandbox_id = egress_events.sandbox_id)
);
UPDATE usage_spans SET project_id = coalesce(
    (SELECT project_id FROM first_projects WHERE organization_id = usage_spans.organization_id AND is_only),
    (SELECT project_id FROM owners WHERE sandbox_id = usage_spans.sandbox_id)
);

-- A volume goes to the project of its writer, or else of the sandbox that last mounted it, for writing if any did.
UPDATE volumes SET project_id = first_projects.project_id FROM first_projects
WHERE first_projects.organization_id = volumes.organization_id;
UPDATE volumes SET project_id = users.project_id FROM (
    SELECT DISTINCT ON (volumes.id) volumes.id, owners.project_id
    FROM sandboxes JOIN owners ON sandbox_id = sandboxes.id CROSS JOIN jsonb_array_elements(mounts) AS mount
    JOIN volumes ON volumes.id = mount ->> 'volume_id'
    WHERE helper_for IS NULL
    ORDER BY volumes.id, writer_id IS DISTINCT FROM sandboxes.id, mount -> 'is_read_only', sandboxes.id DESC
) AS users WHERE users.id = volumes.id;
UPDATE sandboxes SET project_id = volumes.project_id FROM volumes WHERE helper_for = volumes.id;

UPDATE idempotency_keys SET project_id = coalesce(
    (SELECT project_id FROM operations JOIN owners USING (sandbox_id) WHERE id = resource_id COLLATE "C"),
    (SELECT project_id FROM operations JOIN owners USING (sandbox_id) WHERE batch_id = resource_id COLLATE "C" LIMIT 1),
    (SELECT project_id FROM sessions JOIN owners USING (sandbox_id) WHERE id = resource_id COLLATE "C"),
    (SELECT project_id FROM owners WHERE sandbox_id = resource_id COLLATE "C"),
    (SELECT project_id FROM volumes WHERE id = resource_id COLLATE "C"),
    (SELECT project_id FROM first_projects WHERE organization_id = idempotency_keys.organization_id)
);

-- Names are now each project's own.
ALTER TABLE idempotency_keys DROP CONSTRAINT idempotency_keys_pkey, ADD PRIMARY KEY (project_id, route, key);
ALTER TABLE volumes ALTER COLUMN project_id SET NOT NULL, DROP CONSTRAINT volumes_organization_id_name_key,
    ADD UNIQUE (organization_id, project_id, name);
ALTER TABLE snapshots ALTER COLUMN project_id SET NOT NULL;
DROP INDEX snapshots_aliased;
CREATE UNIQUE INDEX snapshots_aliased ON snapshots (project_id, alias) WHERE alias IS NOT NULL;

-- A trigger, since `space down` also adds snapshots to a database that has yet to be migrated.
CREATE FUNCTION inherit_project() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    SELECT project_id INTO NEW.project_id FROM sandboxes WHERE id = NEW.sandbox_id;
    RETURN NEW;
END $$;
CREATE TRIGGER owned BEFORE INSERT ON snapshots FOR EACH ROW EXECUTE FUNCTION inherit_project();
CREATE TRIGGER owned BEFORE INSERT ON usage_spans FOR EACH ROW EXECUTE FUNCTION inherit_project();

-- A family stays within one project. A sandbox that is made from another project's snapshot starts its own.
CREATE OR REPLACE FUNCTION note_descent() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO descents
    SELECT NEW.sandbox_id, snapshots.sandbox_id, CASE WHEN NOT NEW.arguments ? 'forked_from' THEN id END,
        coalesce(root_id, snapshots.sandbox_id)
    FROM snapshots LEFT JOIN descents USING (sandbox_id)
    WHERE id = NEW.snapshot_id AND project_id = (SELECT project_id FROM sandboxes WHERE id = NEW.sandbox_id);
    RETURN NULL;
END $$;

-- Where a family has crossed projects, each line of descent is cut unless both ends are known to be in one.
CREATE TEMPORARY TABLE members ON COMMIT DROP AS
SELECT sandbox_id, project_id FROM owners UNION SELECT sandbox_id, project_id FROM snapshots;
CREATE INDEX ON members (sandbox_id);
CREATE TEMPORARY TABLE mixed ON COMMIT DROP AS
SELECT root_id FROM (SELECT root_id, sandbox_id FROM descents UNION SELECT root_id, root_id FROM descents) AS family
JOIN members USING (sandbox_id) GROUP BY root_id HAVING count(DISTINCT project_id) > 1;
DELETE FROM descents WHERE root_id IN (SELECT root_id FROM mixed) AND NOT EXISTS (
    SELECT FROM members AS child JOIN members AS parent USING (project_id)
    WHERE child.sandbox_id = descents.sandbox_id AND parent.sandbox_id = descents.parent_id
);
WITH RECURSIVE rooted AS (
    SELECT sandbox_id, parent_id AS root_id FROM descents
    WHERE root_id IN (SELECT root_id FROM mixed)
      AND NOT EXISTS (SELECT FROM descents AS elder WHERE elder.sandbox_id = descents.parent_id)
    UNION ALL
    SELECT descents.sandbox_id, rooted.root_id FROM descents JOIN rooted ON parent_id = rooted.sandbox_id
)
UPDATE descents SET root_id = rooted.root_id FROM rooted WHERE rooted.sandbox_id = descents.sandbox_id;

-- Tokens that a key got for another project's sandbox.
CREATE TEMPORARY VIEW out_of_reach AS
SELECT api_keys.id AS key_id, sandboxes.id AS sandbox_id FROM api_keys, sandboxes
WHERE role <> 'admin' AND api_keys.project_id <> sandboxes.project_id;
DELETE FROM port_tokens AS token USING out_of_reach AS pair
WHERE (token.key_id, token.sandbox_id) = (pair.key_id, pair.sandbox_id);
DELETE FROM url_signers AS token USING out_of_reach AS pair
WHERE (token.key_id, token.sandbox_id) = (pair.key_id, pair.sandbox_id);
DELETE FROM attachment_tokens AS token USING sessions, out_of_reach AS pair
WHERE sessions.id = session_id AND (token.key_id, sessions.sandbox_id) = (pair.key_id, pair.sandbox_id);
DROP VIEW out_of_reach;
