-- Those that it may go in, besides the usual ones for credentials. `bound_by` chose them too.
ALTER TABLE secrets ADD COLUMN headers text[] NOT NULL DEFAULT '{}';

-- Each gets those that a stored policy already puts it in: a sandbox's, or a template's default.
WITH policies AS (
    SELECT organization_id, project_id, id AS sandbox_id, network_policy AS policy FROM sandboxes
    UNION
    SELECT organization_id, projects.id, NULL, manifest -> 'network_policy'
    FROM templates JOIN template_names USING (digest) JOIN projects USING (organization_id)
), uses AS (
    SELECT organization_id, project_id, sandbox_id, binding ->> 'credential_reference_id' AS name,
        lower(binding ->> 'header_name') AS header
    FROM policies,
        jsonb_path_query(policy, '$.network_credential_rules[*].credential_header_bindings[*]') AS binding
), bound AS (
    SELECT narrowest.id, array_agg(DISTINCT header) AS headers FROM uses, LATERAL (
        SELECT id FROM secrets
        WHERE organization_id = uses.organization_id AND name = uses.name COLLATE "C"
          AND (project_id IS NULL OR project_id = uses.project_id)
          AND (sandbox_id IS NULL OR sandbox_id = uses.sandbox_id)
        ORDER BY sandbox_id IS NULL, project_id IS NULL LIMIT 1
    ) AS narrowest GROUP BY narrowest.id
)
UPDATE secrets SET headers = bound.headers FROM bound WHERE bound.id = secrets.id;
