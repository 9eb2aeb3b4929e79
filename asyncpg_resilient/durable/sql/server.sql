-- Routines that identify the server and set up a transaction.

CREATE OR REPLACE FUNCTION resilient.timeline() RETURNS integer LANGUAGE plpgsql AS $$
BEGIN
    RETURN ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::integer;
EXCEPTION WHEN insufficient_privilege OR feature_not_supported OR object_not_in_prerequisite_state
THEN
    RETURN 1;  -- Some hosted servers do not expose it.
END $$;

-- Distinguishes these tables from a logical replica or a restored dump, whose timeline may be equal.
CREATE FUNCTION resilient.get_installation_id() RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    table_oid bigint := 'resilient.messages'::regclass::oid;
BEGIN
    RETURN (pg_control_system()).system_identifier # table_oid;
EXCEPTION WHEN insufficient_privilege OR feature_not_supported THEN
    RETURN table_oid;  -- Some hosted servers do not expose the system identifier.
END $$;

-- Changes whenever the tables may have reverted to an earlier state: on another server, after a
-- restart, and after a restore.
CREATE FUNCTION resilient.get_era() RETURNS text LANGUAGE sql STABLE
RETURN extract(epoch FROM pg_postmaster_start_time())::text
    || '/' || 'resilient.messages'::regclass::oid::text;

-- Commits, and starts a transaction that is independent of the session's settings. Every procedure
-- starts with it, so none can run inside a caller's transaction. Each procedure also commits its
-- writes before it returns, so that an unresponsive client holds no lock.
CREATE OR REPLACE PROCEDURE resilient.fresh_transaction() LANGUAGE plpgsql AS $$
BEGIN
    COMMIT;
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SET LOCAL search_path = pg_catalog, pg_temp;
    -- Plans are cached, and a plan for an empty table must also suit a large one.
    SET LOCAL plan_cache_mode = force_generic_plan;
    SET LOCAL enable_seqscan = off;
    SET LOCAL enable_bitmapscan = off;
    SET LOCAL jit = off;
    -- An id that a reader has received must survive a crash.
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = local;
    END IF;
END $$;
