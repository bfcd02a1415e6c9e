-- When the name was given, or the organization last deleted a sandbox of that template. While it has such a
-- sandbox, the template is in use whatever this says, so a create need not write here.
ALTER TABLE template_names ADD COLUMN used_at timestamptz NOT NULL DEFAULT now();

-- It never waits: whoever has locked the row is noting a use too, or deleting it.
CREATE FUNCTION note_template_use() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    UPDATE template_names SET used_at = now() WHERE (name, digest, organization_id) IN (
        SELECT name, digest, organization_id FROM template_names
        WHERE (digest, organization_id) = (NEW.template_digest, NEW.organization_id)
        FOR NO KEY UPDATE SKIP LOCKED
    );
    RETURN NULL;
END $$;
CREATE TRIGGER used AFTER UPDATE OF state ON sandboxes FOR EACH ROW
    WHEN (NEW.state = 'deleted' AND OLD.state <> 'deleted') EXECUTE FUNCTION note_template_use();
