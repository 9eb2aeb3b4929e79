-- Functions that run in a consumer's transaction, before and after its handler.
--
-- Exactly-once processing depends only on finish_batch, a compare-and-swap on the stored position.
-- The lease and begin_batch avoid handler calls whose transaction could not commit.

-- Returns the address of a reader's row. A consumer updates that row once for each batch, and
-- behind an open transaction an index scan visits all those versions. `row_hint`, the address of
-- the version that the consumer wrote last, avoids the scan.
CREATE FUNCTION resilient.find_reader_row(channel_name text, reader_name text, row_hint tid)
RETURNS tid LANGUAGE plpgsql STABLE AS $$
DECLARE
    reader record;
BEGIN
    SELECT channel, name INTO reader FROM resilient.readers WHERE ctid = row_hint;
    IF (reader.channel, reader.name) = (channel_name, reader_name) THEN
        RETURN row_hint;
    END IF;
    RETURN (SELECT ctid FROM resilient.readers WHERE channel = channel_name AND name = reader_name);
END $$;

-- The second key of the shared advisory lock that identifies a reader's transactions in pg_locks.
CREATE FUNCTION resilient.get_batch_key(channel_name text, reader_name text) RETURNS integer
LANGUAGE sql IMMUTABLE
RETURN hashtext(length(channel_name)::text || ' ' || channel_name || reader_name) & 2147483647;

-- The backends that are inside a consumer's transaction.
CREATE FUNCTION resilient.list_batches() RETURNS TABLE (pid integer, batch_key integer)
LANGUAGE sql
BEGIN ATOMIC
    SELECT pid, objid::integer FROM pg_locks
    WHERE locktype = 'advisory' AND classid = 1919251305 AND objsubid = 2
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database());
END;

-- Returns NULLs unless `holder_id` has the lease, the stored position is the `after_` one, and the
-- new position exists on this server. A batch that was fetched before a failover fails that test.
-- A failover gap can change only the timeline, so that is part of the position.
CREATE FUNCTION resilient.begin_batch(
    channel_name text, reader_name text, holder_id uuid, row_hint tid,
    after_id bigint, after_timeline integer, new_id bigint, new_timeline integer,
    OUT backend_pid integer, OUT batch_xid xid8
) LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
BEGIN
    -- The handler would fail, and that would count against its message.
    IF current_setting('transaction_read_only') = 'on' THEN
        RAISE read_only_sql_transaction USING
            MESSAGE = 'cannot store a position in a read-only transaction';
    END IF;
    row_hint := resilient.find_reader_row(channel_name, reader_name, row_hint);
    PERFORM FROM resilient.readers
    WHERE ctid = row_hint AND holder = holder_id
      AND handled_id = after_id AND least(timeline, new_timeline) = after_timeline;
    IF NOT FOUND OR new_timeline <> resilient.timeline() THEN
        RETURN;
    END IF;
    PERFORM FROM resilient.messages WHERE channel = channel_name AND id = new_id LIMIT 1;
    IF NOT FOUND AND new_id NOT IN (0, after_id) THEN
        PERFORM FROM resilient.channels WHERE channel = channel_name AND pruned_id = new_id;
        IF NOT FOUND THEN
            RETURN;
        END IF;
    END IF;

    -- Above READ COMMITTED, a lease renewal during the handler would make finish_batch fail.
    IF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        PERFORM FROM resilient.readers WHERE ctid = row_hint FOR UPDATE;
    END IF;
    PERFORM pg_advisory_xact_lock_shared(
        1919251305, resilient.get_batch_key(channel_name, reader_name));
    backend_pid := pg_backend_pid();
    batch_xid := pg_current_xact_id();
END $$;

-- Moves the stored position from `after_id` to `new_id`, and extends the lease of `holder_id`.
-- Returns NULLs if the position has changed, and the caller must then roll back.
CREATE FUNCTION resilient.finish_batch(
    channel_name text, reader_name text, holder_id uuid, row_hint tid,
    after_id bigint, after_timeline integer, new_id bigint, new_timeline integer,
    batch_xid xid8, seconds float8,
    OUT new_row_hint tid, OUT is_holder boolean
) LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
BEGIN
    IF pg_xact_status(batch_xid) = 'aborted' THEN
        RAISE invalid_transaction_termination USING
            MESSAGE = 'the handler rolled back the transaction of its batch';
    END IF;
    -- The row lock blocks a takeover, so it must not outlast the lease if COMMIT never arrives.
    PERFORM set_config('idle_in_transaction_session_timeout', ceil(seconds * 1000)::text, true);

    row_hint := resilient.find_reader_row(channel_name, reader_name, row_hint);
    SELECT ctid INTO row_hint FROM resilient.readers WHERE ctid = row_hint FOR UPDATE;
    IF NOT FOUND THEN  -- A concurrent update has moved the row.
        SELECT ctid INTO row_hint FROM resilient.readers
        WHERE channel = channel_name AND name = reader_name FOR UPDATE;
    END IF;
    UPDATE resilient.readers
    SET handled_id = new_id, timeline = new_timeline,
        held_until = CASE WHEN holder = holder_id
                          THEN clock_timestamp() + make_interval(secs => seconds)
                          ELSE held_until END
    WHERE ctid = row_hint
      AND handled_id = after_id AND least(timeline, new_timeline) = after_timeline
    RETURNING ctid, holder IS NOT DISTINCT FROM holder_id INTO new_row_hint, is_holder;
END $$;

-- The backends in another transaction of the same consumer name that block `blocked_pid`, directly
-- or through other waiters. One that waits for a synchronous standby is excluded: termination
-- would commit it without that one.
CREATE FUNCTION resilient.find_blocking_batches(blocked_pid integer) RETURNS SETOF integer
LANGUAGE sql
BEGIN ATOMIC
    WITH RECURSIVE wait_chain (pid) AS (
        SELECT blocked_pid UNION SELECT unnest(pg_blocking_pids(pid)) FROM wait_chain
    )
    SELECT blocker.pid
    FROM resilient.list_batches() blocked JOIN resilient.list_batches() blocker USING (batch_key)
    WHERE blocked.pid = blocked_pid AND blocker.pid <> blocked_pid
      AND blocker.pid IN (SELECT pid FROM wait_chain)
      AND (SELECT wait_event FROM pg_stat_get_activity(blocker.pid)) IS DISTINCT FROM 'SyncRep';
END;
