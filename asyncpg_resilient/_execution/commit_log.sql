-- The commit log of asyncpg-resilient, format version 1.
--
-- This is one statement, so it is atomic however it is sent. A second run changes nothing.

DO $install$
DECLARE
    original_search_path pg_catalog.text := pg_catalog.current_setting('search_path');
BEGIN
PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);
PERFORM pg_advisory_xact_lock(8243121589386899054);  -- shared by all installers of this schema
LOCK pg_namespace IN ACCESS SHARE MODE;  -- refreshes this backend's catalog cache

IF to_regnamespace('resilient') IS NULL THEN  -- IF NOT EXISTS needs the CREATE privilege
    CREATE SCHEMA resilient;
END IF;

IF to_regclass('resilient.commit_log_state') IS NULL THEN
    -- One row for each committed transaction.
    CREATE TABLE resilient.commit_log (
        logged_at timestamptz NOT NULL DEFAULT clock_timestamp(),
        token uuid NOT NULL DEFAULT gen_random_uuid(),
        PRIMARY KEY (logged_at, token)
    );

    CREATE TABLE resilient.commit_log_state (
        only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
        version integer NOT NULL,
        retention interval NOT NULL DEFAULT '5 minutes' CHECK (retention > '0'),
        -- The log is complete from this time on. The absence of an older token proves nothing.
        horizon timestamptz NOT NULL DEFAULT clock_timestamp(),
        -- Each transaction with an older token had ended at advanced_at.
        next_horizon timestamptz NOT NULL DEFAULT '-infinity',
        advanced_at timestamptz NOT NULL DEFAULT '-infinity'
    );
    INSERT INTO resilient.commit_log_state (version) VALUES (1);

    -- It runs with its owner's privileges and is public, because a transaction may SET ROLE.
    CREATE FUNCTION resilient.log_commit() RETURNS json
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $function$
    DECLARE
        entry resilient.commit_log;
    BEGIN
        IF current_setting('transaction_read_only')::boolean THEN
            RETURN NULL;
        END IF;
        INSERT INTO resilient.commit_log DEFAULT VALUES RETURNING * INTO entry;
        RETURN to_json(entry);
    END
    $function$;
    GRANT USAGE ON SCHEMA resilient TO PUBLIC;
    GRANT EXECUTE ON FUNCTION resilient.log_commit() TO PUBLIC;
END IF;

PERFORM set_config('search_path', original_search_path, true);
END
$install$;
