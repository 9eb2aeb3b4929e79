-- The tables and routines of asyncpg-resilient's durable channels, format version 2.
--
-- A message is inserted with id 0. The first reader that sees it committed assigns its id. Ids
-- therefore become visible in increasing order, and `id > position` skips no message, although
-- publishers share no lock. Every routine runs with its caller's privileges.
--
-- This is one statement, so it is atomic however it is sent. It creates format 1 if the tables
-- are missing, and then migrates format 1 to format 2. On format 2 it changes nothing.

DO $install$
DECLARE
    caller_search_path pg_catalog.text := pg_catalog.current_setting('search_path');
    caller_lock_timeout pg_catalog.text := pg_catalog.current_setting('lock_timeout');
    installed_version integer;
BEGIN
PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);
PERFORM pg_advisory_xact_lock(8243121589386899054);  -- Serializes the installers of all releases.
LOCK pg_namespace IN ACCESS SHARE MODE;  -- Refreshes this backend's catalog cache.

IF to_regclass('resilient.settings') IS NOT NULL THEN
    SELECT version INTO installed_version FROM resilient.settings;
    IF installed_version > 2 THEN
        RAISE feature_not_supported USING
            MESSAGE = format('schema "resilient" has format version %s, but this release of '
                             'asyncpg-resilient supports versions 1 and 2', installed_version),
            HINT = 'Upgrade asyncpg-resilient.';
    END IF;
    -- Under REPEATABLE READ, `installed_version` can be out of date. A catalog lookup cannot.
    IF to_regproc('resilient.acquire_lease') IS NOT NULL THEN
        PERFORM set_config('search_path', caller_search_path, true);
        RETURN;
    END IF;
    IF NOT pg_has_role((SELECT relowner FROM pg_class WHERE oid = 'resilient.settings'::regclass),
                       'USAGE') THEN
        RAISE insufficient_privilege USING
            MESSAGE = format('schema "resilient" has format version 1, and role %I cannot '
                             'migrate it to version 2', current_user),
            HINT = 'Run durable.install or durable.SCHEMA once as the owner of its tables.';
    END IF;
ELSE
    IF to_regnamespace('resilient') IS NULL THEN  -- IF NOT EXISTS would require CREATE privilege.
        CREATE SCHEMA resilient;
    END IF;

    CREATE TABLE resilient.settings (
        only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
        version integer NOT NULL,
        retention interval NOT NULL DEFAULT '7 days' CHECK (retention > '0')
    );
    INSERT INTO resilient.settings (version) VALUES (1);

    CREATE TABLE resilient.messages (
        id bigint NOT NULL DEFAULT 0,                       -- 0 until it is numbered
        seq bigint GENERATED ALWAYS AS IDENTITY (CACHE 1),  -- the order of the calls to publish
        published_at timestamptz NOT NULL DEFAULT clock_timestamp(),
        channel text COLLATE "C" NOT NULL,
        payload text NOT NULL,
        PRIMARY KEY (channel, id, seq)
    );

    -- Only readers write this table. Numbering and pruning a channel require its row lock.
    CREATE TABLE resilient.channels (
        channel text COLLATE "C" PRIMARY KEY,
        last_id bigint NOT NULL DEFAULT 0,    -- the highest id when this row was last written
        pruned_id bigint NOT NULL DEFAULT 0,  -- the highest id deleted
        era text,                             -- see resilient.get_era
        floor_seq bigint NOT NULL DEFAULT 0,  -- used only by the routines of format 1
        mark_seq bigint NOT NULL DEFAULT 0,   -- see resilient.get_scan_start
        mark_xid xid8 NOT NULL DEFAULT '0'
    );

    CREATE TABLE resilient.readers (
        channel text COLLATE "C",
        name text COLLATE "C",
        handled_id bigint NOT NULL,  -- the position: every message up to this id is handled
        timeline integer NOT NULL,   -- the reader has had a Gap for each failover up to this one
        holder uuid,                 -- the lease holder; NULL after a release
        held_until timestamptz,
        PRIMARY KEY (channel, name)
    );
END IF;

-- The migration to format 2. It does not lock `messages` against publishers. Readers lock these
-- two tables in either order, and a waiting lock request blocks them all. Short attempts therefore
-- replace one long wait, which could deadlock, or let leases expire behind a running pg_dump.
PERFORM set_config('lock_timeout', '100ms', true);
FOR attempt IN REVERSE 200..1 LOOP
    BEGIN
        LOCK resilient.channels, resilient.readers;
        EXIT;
    EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
        IF attempt = 1 THEN
            RAISE lock_not_available USING
                MESSAGE = 'could not lock resilient.channels and resilient.readers in 60 s',
                HINT = 'Retry when the transaction or the dump that uses them has ended.';
        END IF;
        PERFORM pg_sleep(0.2);
    END;
END LOOP;
PERFORM set_config('lock_timeout', caller_lock_timeout, true);

ALTER TABLE resilient.channels
    ADD scan_seq bigint NOT NULL DEFAULT 0,  -- these three: see resilient.get_scan_start
    ADD open_xids xid8[] NOT NULL DEFAULT '{}',
    ADD open_seqs bigint[] NOT NULL DEFAULT '{}',
    ADD failover_id bigint NOT NULL DEFAULT 0;  -- the highest id from before `timeline`
ALTER TABLE resilient.readers
    ADD seek_count bigint NOT NULL DEFAULT 0;   -- lets the lease holder detect a seek

-- include server.sql
-- include publishing.sql
-- include numbering.sql
-- include reading.sql
-- include leases.sql
-- include consumers.sql
-- include administration.sql

-- The timeline of the latest numbering. A constant default fills the existing rows without an
-- UPDATE, which under REPEATABLE READ would conflict with the readers' recent ones.
EXECUTE format('ALTER TABLE resilient.channels ADD timeline integer NOT NULL DEFAULT %s',
               resilient.timeline());
ALTER TABLE resilient.channels ALTER timeline SET DEFAULT 1;

UPDATE resilient.settings SET version = 2;

PERFORM set_config('search_path', caller_search_path, true);
END $install$;
