-- What a shortage of memory on its host has done to the sandbox: a `PressureEffect`.
ALTER TABLE sandboxes ADD COLUMN memory_pressure text;

CREATE FUNCTION report_slowed() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO lifecycle_events (organization_id, sandbox_id, event_type, event)
    VALUES (NEW.organization_id, NEW.id, 'sandbox.slowed', jsonb_build_object(
        'state', NEW.state, 'reason', 'memory_pressure'
    ));
    RETURN NULL;
END $$;
CREATE TRIGGER slowed AFTER UPDATE OF memory_pressure ON sandboxes
    FOR EACH ROW WHEN (OLD.memory_pressure IS NULL AND NEW.memory_pressure = 'slowed')
    EXECUTE FUNCTION report_slowed();
