-- Routines that assign ids to committed messages.
--
-- While any write transaction is open, the server removes no old row version. The cost of
-- numbering must not grow with their count, so it skips the old versions in `messages`
-- (get_scan_start) and creates few in `channels` (number).

-- The highest id that the channel has assigned.
CREATE FUNCTION resilient.get_last_id(state resilient.channels) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN greatest(state.last_id, state.pruned_id, (
        SELECT id FROM resilient.messages
        WHERE channel = state.channel AND id > state.pruned_id ORDER BY id DESC LIMIT 1));
END $$;

-- Locks a channel's row, which it creates if necessary. The result has the exact last_id.
CREATE OR REPLACE FUNCTION resilient.lock_channel(the_channel text) RETURNS resilient.channels
LANGUAGE plpgsql AS $$
DECLARE
    state resilient.channels;
BEGIN
    LOOP
        SELECT * INTO state FROM resilient.channels WHERE channel = the_channel FOR UPDATE;
        EXIT WHEN FOUND;
        INSERT INTO resilient.channels (channel) VALUES (the_channel) ON CONFLICT DO NOTHING;
    END LOOP;
    state.last_id := resilient.get_last_id(state);
    RETURN state;
END $$;

-- A lower bound for the seq of the unnumbered messages that the calling statement can see.
-- Numbering leaves dead index entries at id 0, and a scan from this bound skips them.
--
-- Invariant: an unnumbered message below scan_seq belongs to a transaction in open_xids, and its
-- seq is at least that transaction's element of open_seqs. A transaction that stays open thus
-- costs one longer scan, after it ends.
--
-- scan_seq advances to mark_seq, which was drawn before mark_xid was assigned. A publisher has its
-- xid before its seq, so only a transaction older than mark_xid can commit a message below it.
CREATE FUNCTION resilient.get_scan_start(state resilient.channels) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF state.era IS DISTINCT FROM resilient.get_era() THEN
        RETURN 0;
    ELSIF cardinality(state.open_xids) = 0 THEN
        RETURN state.scan_seq;
    END IF;
    RETURN least(state.scan_seq, (
        SELECT min(seq) FROM unnest(state.open_xids, state.open_seqs) open_transaction (xid, seq)
        WHERE pg_visible_in_snapshot(xid, pg_current_snapshot())));
END $$;

-- Returns a channel's state for a new era. Ids jump past any that were lost: to the clock's
-- microseconds plus one day for each timeline, which exceeds the ids of a former primary even if
-- its clock was ahead. No id is reused, so a reader whose last id does not exist detects the loss.
CREATE FUNCTION resilient.start_era(state resilient.channels) RETURNS resilient.channels
LANGUAGE plpgsql AS $$
DECLARE
    current_timeline integer := resilient.timeline();
    clock_id bigint := extract(epoch FROM clock_timestamp()) * 1e6;
    timeline_offset bigint := current_timeline * 86400e6;
BEGIN
    IF current_timeline > state.timeline THEN
        state.failover_id := state.last_id;
    END IF;
    state.last_id := timeline_offset
        + CASE WHEN timeline_offset + clock_id > state.last_id THEN clock_id ELSE state.last_id END;
    SELECT resilient.get_era(), current_timeline, 0, '0', 0, '{}', '{}'
    INTO state.era, state.timeline, state.mark_seq, state.mark_xid,
         state.scan_seq, state.open_xids, state.open_seqs;
    RETURN state;
END $$;

-- Assigns ids to a channel's next committed messages. `more` is true if others may remain.
CREATE OR REPLACE PROCEDURE resilient.number(the_channel text, OUT more boolean)
LANGUAGE plpgsql AS $$
DECLARE
    batch_size CONSTANT integer := 5000;
    max_scan_distance CONSTANT integer := 256;  -- The state is written only beyond this many seqs.
    state resilient.channels;
    is_new_era boolean;
    start_seq bigint;
    first_seq bigint;
    last_seq bigint;
    numbered_count integer;
    numbering_snapshot pg_catalog.pg_snapshot;
BEGIN
    CALL resilient.fresh_transaction();
    more := false;
    SELECT * INTO state FROM resilient.channels WHERE channel = the_channel;
    SELECT seq INTO first_seq FROM resilient.messages
    WHERE channel = the_channel AND id = 0 AND seq >= (SELECT resilient.get_scan_start(state))
    ORDER BY seq LIMIT 1;
    IF NOT FOUND THEN
        RETURN;
    END IF;

    state := resilient.lock_channel(the_channel);  -- Assigns the xid, after first_seq was drawn.
    is_new_era := state.era IS DISTINCT FROM resilient.get_era();
    IF is_new_era THEN
        state := resilient.start_era(state);
    END IF;

    -- One statement, because the scan start is valid only for the snapshot that computed it.
    WITH scan AS MATERIALIZED (
        SELECT resilient.get_scan_start(state) AS seq
    ), numbered AS (
        UPDATE resilient.messages m SET id = state.last_id + unnumbered.ordinal
        FROM (SELECT ctid, row_number() OVER (ORDER BY seq ROWS UNBOUNDED PRECEDING) AS ordinal
              FROM resilient.messages WHERE channel = the_channel AND id = 0 AND seq >= (TABLE scan)
              ORDER BY seq LIMIT batch_size) unnumbered
        WHERE m.ctid = unnumbered.ctid
        RETURNING m.seq
    )
    SELECT count(*), max(seq), (TABLE scan), pg_current_snapshot()
    INTO numbered_count, last_seq, start_seq, numbering_snapshot FROM numbered;
    more := numbered_count = batch_size;

    IF is_new_era OR greatest(last_seq, state.mark_seq) - start_seq > max_scan_distance THEN
        UPDATE resilient.channels
        SET last_id = state.last_id + numbered_count,
            era = state.era, timeline = state.timeline, failover_id = state.failover_id,
            scan_seq = least(state.mark_seq, CASE WHEN more THEN last_seq END),
            mark_seq = greatest(state.mark_seq, first_seq),
            mark_xid = pg_current_xact_id(),
            (open_xids, open_seqs) = (
                SELECT coalesce(array_agg(xid), '{}'),
                       coalesce(array_agg(coalesce(seq, state.scan_seq)), '{}')
                FROM pg_snapshot_xip(numbering_snapshot) running (xid)
                LEFT JOIN unnest(state.open_xids, state.open_seqs) recorded (xid, seq) USING (xid)
                WHERE xid < state.mark_xid)
        WHERE channel = the_channel;
    END IF;
    COMMIT;
END $$;
