-- An organization's usage is the sum of its rows. One row alone means nothing, and may be negative.
CREATE TABLE quota_usage (
    organization_id  uuid NOT NULL,
    slot             integer NOT NULL,
    sandboxes        bigint NOT NULL,
    vcpu             bigint NOT NULL,
    memory_mib       bigint NOT NULL,
    -- Without templates.
    storage_mib      bigint NOT NULL,
    -- How many template names have been added or removed.
    template_changes bigint NOT NULL,
    PRIMARY KEY (organization_id, slot)
);

-- A template counts once however many names it has, which no trigger can know without waiting for other
-- transactions. So this caches the sum. It is right for as long as `changes` equals `template_changes`.
CREATE TABLE template_usage (
    organization_id uuid PRIMARY KEY,
    changes         bigint NOT NULL,
    storage_mib     bigint NOT NULL
);

-- Takes the first slot that no other transaction has. So it never waits, and cannot deadlock.
CREATE FUNCTION add_usage(
    owner uuid,
    sandboxes bigint = 0,
    vcpu bigint = 0,
    memory_mib bigint = 0,
    storage_mib bigint = 0,
    template_changes bigint = 0
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    free integer := 0;
BEGIN
    IF sandboxes = 0 AND vcpu = 0 AND memory_mib = 0 AND storage_mib = 0 AND template_changes = 0 THEN
        RETURN;
    END IF;
    WHILE NOT pg_try_advisory_xact_lock(hashtext(owner::text), free) LOOP
        free := free + 1;
    END LOOP;
    INSERT INTO quota_usage AS held VALUES (owner, free, sandboxes, vcpu, memory_mib, storage_mib, template_changes)
    ON CONFLICT (organization_id, slot) DO UPDATE SET
        sandboxes = held.sandboxes + excluded.sandboxes,
        vcpu = held.vcpu + excluded.vcpu,
        memory_mib = held.memory_mib + excluded.memory_mib,
        storage_mib = held.storage_mib + excluded.storage_mib,
        template_changes = held.template_changes + excluded.template_changes;
END $$;

-- In a trigger, OLD is null for an insert and NEW for a delete, and then this gives 0.
CREATE FUNCTION amount_if(counts boolean, amount bigint) RETURNS bigint LANGUAGE sql IMMUTABLE
    AS $$ SELECT CASE WHEN counts THEN amount ELSE 0 END $$;

CREATE FUNCTION has_machine(state text, frozen_from text) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT state <> 'deleted' AND (state NOT IN ('suspended', 'stopped', 'failed') OR frozen_from IS NOT NULL)
$$;

-- A snapshot that is being made counts as the largest that it could be.
CREATE FUNCTION snapshot_mib(name text, state text, size_bytes bigint, largest_mib bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
    SELECT amount_if(name IS NOT NULL AND state <> 'deleted', coalesce((size_bytes + 1048575) / 1048576, largest_mib))
$$;

CREATE FUNCTION count_sandbox() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    was_kept boolean := OLD.state <> 'deleted';
    is_kept boolean := NEW.state <> 'deleted';
    was_live boolean := has_machine(OLD.state, OLD.frozen_from);
    is_live boolean := has_machine(NEW.state, NEW.frozen_from);
BEGIN
    PERFORM add_usage(
        coalesce(NEW.organization_id, OLD.organization_id),
        sandboxes => amount_if(is_kept, 1) - amount_if(was_kept, 1),
        vcpu => amount_if(is_live, NEW.vcpu) - amount_if(was_live, OLD.vcpu),
        memory_mib => amount_if(is_live, NEW.memory_mib) - amount_if(was_live, OLD.memory_mib),
        storage_mib => amount_if(is_kept, NEW.disk_mib) - amount_if(was_kept, OLD.disk_mib)
    );
    RETURN NULL;
END $$;
CREATE TRIGGER counted AFTER INSERT OR DELETE OR UPDATE OF state, frozen_from, vcpu, memory_mib, disk_mib
    ON sandboxes FOR EACH ROW EXECUTE FUNCTION count_sandbox();

CREATE FUNCTION count_volume() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM add_usage(
        coalesce(NEW.organization_id, OLD.organization_id),
        storage_mib => amount_if(NEW.name IS NOT NULL, NEW.size_mib) - amount_if(OLD.name IS NOT NULL, OLD.size_mib)
    );
    RETURN NULL;
END $$;
CREATE TRIGGER counted AFTER INSERT OR DELETE OR UPDATE OF name, size_mib
    ON volumes FOR EACH ROW EXECUTE FUNCTION count_volume();

CREATE FUNCTION count_snapshot() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM add_usage(
        coalesce(NEW.organization_id, OLD.organization_id),
        storage_mib => snapshot_mib(NEW.name, NEW.state, NEW.size_bytes, NEW.memory_mib + NEW.disk_mib)
            - snapshot_mib(OLD.name, OLD.state, OLD.size_bytes, OLD.memory_mib + OLD.disk_mib)
    );
    RETURN NULL;
END $$;
CREATE TRIGGER counted AFTER INSERT OR DELETE OR UPDATE OF name, state, size_bytes, memory_mib, disk_mib
    ON snapshots FOR EACH ROW EXECUTE FUNCTION count_snapshot();

CREATE FUNCTION count_template_name() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM add_usage(coalesce(NEW.organization_id, OLD.organization_id), template_changes => 1);
    RETURN NULL;
END $$;
CREATE TRIGGER counted AFTER INSERT OR DELETE OR UPDATE OF digest
    ON template_names FOR EACH ROW EXECUTE FUNCTION count_template_name();

-- A sandbox without a machine counts from the request that will give it one.
CREATE INDEX operations_starting ON operations (organization_id)
    WHERE completed_at IS NULL AND kind IN ('wake_sandbox', 'start_sandbox', 'rollback_sandbox');

-- After the triggers, since creating them has locked other writers out until the commit.
INSERT INTO quota_usage
SELECT organization_id, 0, sum(sandboxes), sum(vcpu), sum(memory_mib), sum(storage_mib), 0 FROM (
    SELECT organization_id, 1, amount_if(has_machine(state, frozen_from), vcpu),
        amount_if(has_machine(state, frozen_from), memory_mib), disk_mib
    FROM sandboxes WHERE state <> 'deleted'
    UNION ALL SELECT organization_id, 0, 0, 0, size_mib FROM volumes WHERE name IS NOT NULL
    UNION ALL SELECT organization_id, 0, 0, 0, snapshot_mib(name, state, size_bytes, memory_mib + disk_mib) FROM snapshots
) AS owned (organization_id, sandboxes, vcpu, memory_mib, storage_mib)
GROUP BY organization_id;
