-- Routines for the lease that makes one process the active reader of a name.
--
-- They never wait for the reader's row lock, which a consumer's transaction or a seek can hold.
-- `outcome` is 'held', 'denied' if the lease is another process's, or 'locked'.
-- With 'held' they return the stored position. A restore into a new cluster resets the timeline,
-- so the timeline that they return is at most the server's.

-- Grants the lease to `holder_id` for `seconds`, if it is free. Otherwise the caller retries after
-- `retry_delay`. An unknown name is registered at the caller's position, or before the oldest
-- message if the caller has none from this timeline.
CREATE PROCEDURE resilient.acquire_lease(
    channel_name text, reader_name text, holder_id uuid, seconds float8,
    own_id bigint, own_timeline integer,
    OUT outcome text, OUT stored_id bigint, OUT stored_timeline integer,
    OUT stored_seek_count bigint, OUT retry_delay float8
) LANGUAGE plpgsql AS $$
DECLARE
    reader resilient.readers;
BEGIN
    CALL resilient.fresh_transaction();
    IF NOT EXISTS (SELECT FROM resilient.readers WHERE channel = channel_name AND name = reader_name)
    THEN
        INSERT INTO resilient.readers (channel, name, handled_id, timeline)
        SELECT channel_name, reader_name,
               coalesce(CASE WHEN own_timeline = resilient.timeline() THEN own_id END, pruned_id),
               coalesce(own_timeline, resilient.timeline())
        FROM resilient.lock_channel(channel_name) ON CONFLICT DO NOTHING;
    END IF;

    SELECT * INTO reader FROM resilient.readers
    WHERE channel = channel_name AND name = reader_name FOR UPDATE SKIP LOCKED;
    retry_delay := extract(epoch FROM reader.held_until - clock_timestamp());
    IF NOT FOUND THEN
        SELECT 'locked', 0.25 INTO outcome, retry_delay;
    -- No lease is a minute long, so a longer remainder means that the clock was set back.
    ELSIF reader.holder <> holder_id AND retry_delay BETWEEN 0 AND 60 THEN
        outcome := 'denied';
    ELSE
        UPDATE resilient.readers
        SET holder = holder_id, held_until = clock_timestamp() + make_interval(secs => seconds),
            timeline = least(timeline, resilient.timeline())
        WHERE channel = channel_name AND name = reader_name
        RETURNING 'held', handled_id, timeline, seek_count, NULL
        INTO outcome, stored_id, stored_timeline, stored_seek_count, retry_delay;
    END IF;
    COMMIT;
END $$;

-- Extends the lease of `holder_id` by `seconds`, or releases it if they are 0. It also stores the
-- caller's position, unless that is NULL or a seek has changed the seek count.
CREATE PROCEDURE resilient.renew_lease(
    channel_name text, reader_name text, holder_id uuid, seconds float8,
    own_id bigint, own_timeline integer, own_seek_count bigint,
    OUT outcome text, OUT stored_id bigint, OUT stored_timeline integer,
    OUT stored_seek_count bigint
) LANGUAGE plpgsql AS $$
DECLARE
    reader resilient.readers;
BEGIN
    CALL resilient.fresh_transaction();
    SELECT * INTO reader FROM resilient.readers
    WHERE channel = channel_name AND name = reader_name AND holder = holder_id
    FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        PERFORM FROM resilient.readers
        WHERE channel = channel_name AND name = reader_name AND holder = holder_id;
        outcome := CASE WHEN FOUND THEN 'locked' ELSE 'denied' END;
        RETURN;
    END IF;

    IF own_id IS NOT NULL AND coalesce(own_seek_count = reader.seek_count, true) THEN
        reader.handled_id := own_id;
        reader.timeline := own_timeline;
    END IF;
    UPDATE resilient.readers
    SET handled_id = reader.handled_id, timeline = reader.timeline,
        holder = CASE WHEN seconds > 0 THEN holder END,
        held_until = clock_timestamp() + make_interval(secs => seconds)
    WHERE channel = channel_name AND name = reader_name
    RETURNING 'held', handled_id, least(timeline, resilient.timeline()), seek_count
    INTO outcome, stored_id, stored_timeline, stored_seek_count;
    IF seconds = 0 THEN
        PERFORM pg_notify(resilient.wake_channel(channel_name), 'turn');
    END IF;
    COMMIT;
END $$;

-- The interface of format 1 to the same leases, for processes that have not been upgraded yet.

CREATE OR REPLACE PROCEDURE resilient.take_turn(
    the_channel text, the_name text, the_holder uuid, seconds float8, own_id bigint,
    OUT after_id bigint, OUT failed_over boolean, OUT wait float8
) LANGUAGE plpgsql AS $$
DECLARE
    outcome pg_catalog.text;
    current_timeline integer;
    stored_timeline integer;
    seek_count bigint;
BEGIN
    CALL resilient.fresh_transaction();
    current_timeline := resilient.timeline();
    CALL resilient.acquire_lease(the_channel, the_name, the_holder, seconds, own_id,
        current_timeline, outcome, after_id, stored_timeline, seek_count, wait);
    failed_over := stored_timeline OPERATOR(pg_catalog.<) current_timeline;
END $$;

CREATE OR REPLACE PROCEDURE resilient.keep_turn(
    the_channel text, the_name text, the_holder uuid, seconds float8, after_id bigint,
    OUT held boolean
) LANGUAGE plpgsql AS $$
DECLARE
    outcome pg_catalog.text;
    current_timeline integer;
    stored_id bigint;
    stored_timeline integer;
    seek_count bigint;
BEGIN
    CALL resilient.fresh_transaction();
    current_timeline := resilient.timeline();
    LOOP
        CALL resilient.renew_lease(the_channel, the_name, the_holder, seconds, after_id,
            current_timeline, NULL, outcome, stored_id, stored_timeline, seek_count);
        EXIT WHEN outcome OPERATOR(pg_catalog.<>) 'locked';
        PERFORM pg_catalog.pg_sleep(0.01);
    END LOOP;
    held := outcome OPERATOR(pg_catalog.=) 'held';
END $$;
