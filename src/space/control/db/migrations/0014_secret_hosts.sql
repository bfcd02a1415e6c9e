ALTER TABLE secrets
    -- Where it may be sent. With none, it goes nowhere.
    ADD COLUMN hosts     text[] NOT NULL DEFAULT '{}',
    -- The API key that chose the hosts, or that has yet to. Null if Space did.
    ADD COLUMN bound_by  uuid,
    -- It holds a value that was written out in one of E2B's header rules, and goes with that rule.
    ADD COLUMN is_inline boolean NOT NULL DEFAULT false;

UPDATE secrets SET is_inline = true
WHERE sandbox_id IS NOT NULL AND name ~ '^e2b-header-(first|[0-9a-f]{16})-[0-9]+$';

-- Each is bound to the hosts that a stored policy already sends it to: a sandbox's, or a template's default.
WITH policies AS (
    SELECT organization_id, project_id, id AS sandbox_id, network_policy AS policy FROM sandboxes
    UNION
    SELECT organization_id, projects.id, NULL, manifest -> 'network_policy'
    FROM templates JOIN template_names USING (digest) JOIN projects USING (organization_id)
), uses AS (
    SELECT organization_id, project_id, sandbox_id, binding ->> 'credential_reference_id' AS name,
        concat_ws(':', rule #>> '{destination,exact_host}', nullif(rule #>> '{destination,port}', '443')) AS host
    FROM policies, jsonb_path_query(policy, '$.network_credential_rules[*]') AS rule,
        jsonb_array_elements(rule -> 'credential_header_bindings') AS binding
), bound AS (
    SELECT narrowest.id, array_agg(DISTINCT host) AS hosts FROM uses, LATERAL (
        SELECT id FROM secrets
        WHERE organization_id = uses.organization_id AND name = uses.name COLLATE "C"
          AND (project_id IS NULL OR project_id = uses.project_id)
          AND (sandbox_id IS NULL OR sandbox_id = uses.sandbox_id)
        ORDER BY sandbox_id IS NULL, project_id IS NULL LIMIT 1
    ) AS narrowest GROUP BY narrowest.id
)
UPDATE secrets SET hosts = bound.hosts FROM bound WHERE bound.id = secrets.id;
