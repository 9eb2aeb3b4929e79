-- Routines that inspect and change named readers, and delete old messages.

-- The messages that each named reader has not handled. NULL for `channel_name` selects all readers.
CREATE FUNCTION resilient.get_lag(channel_name text DEFAULT NULL, reader_name text DEFAULT NULL)
RETURNS TABLE (
    channel text, name text, message_count bigint, oldest_published_at timestamptz,
    is_active boolean
) LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off
BEGIN ATOMIC
    SELECT reader.channel, reader.name, backlog.message_count, backlog.oldest_published_at,
           reader.holder IS NOT NULL AND reader.held_until > statement_timestamp()
    FROM resilient.readers reader
    LEFT JOIN resilient.channels state USING (channel)
    CROSS JOIN LATERAL (
        SELECT count(*) AS message_count, min(published_at) AS oldest_published_at
        FROM (SELECT published_at FROM resilient.messages m
              WHERE m.channel = reader.channel AND id > reader.handled_id
              UNION ALL
              SELECT published_at FROM resilient.messages m
              WHERE m.channel = reader.channel AND id = 0
                AND seq >= (SELECT resilient.get_scan_start(state))) unhandled
    ) backlog
    WHERE channel_name IS NULL OR (reader.channel, reader.name) = (channel_name, reader_name)
    ORDER BY reader.channel, reader.name;
END;

-- Sets a named reader's position, in the caller's transaction. Returns 'done', or the reason why
-- it changed nothing: 'unknown_id', 'unknown_name' or 'inside_batch'.
CREATE FUNCTION resilient.seek(channel_name text, reader_name text, after_id bigint) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (pg_backend_pid(), resilient.get_batch_key(channel_name, reader_name))
       IN (SELECT * FROM resilient.list_batches()) THEN
        RETURN 'inside_batch';
    END IF;
    PERFORM FROM resilient.messages
    WHERE channel = channel_name AND id IN (after_id, least(after_id, 9223372036854775806) + 1)
    LIMIT 1;
    IF NOT FOUND AND after_id > coalesce(
        (SELECT pruned_id FROM resilient.channels WHERE channel = channel_name), 0) THEN
        RETURN 'unknown_id';
    END IF;
    UPDATE resilient.readers SET handled_id = after_id, seek_count = seek_count + 1
    WHERE channel = channel_name AND name = reader_name;
    IF NOT FOUND THEN
        RETURN 'unknown_name';
    END IF;
    PERFORM pg_notify(resilient.wake_channel(channel_name), 'turn');
    RETURN 'done';
END $$;

CREATE OR REPLACE PROCEDURE resilient.forget(the_channel text, the_name text)
LANGUAGE plpgsql AS $$
BEGIN
    CALL resilient.fresh_transaction();
    DELETE FROM resilient.readers WHERE channel = the_channel AND name = the_name;
    COMMIT;
END $$;

-- Deletes, in batches, the messages that are older than the retention and that every named reader
-- has handled. It stops after `seconds`, if given, and the next call continues from `resume_at`.
CREATE OR REPLACE PROCEDURE resilient.prune(
    INOUT resume_at text DEFAULT NULL, seconds float8 DEFAULT NULL
) LANGUAGE plpgsql AS $$
DECLARE
    has_unnumbered boolean;
    last_pruned_id bigint;
    last_expired_id bigint;
    cutoff pg_catalog.timestamptz;
BEGIN
    CALL resilient.fresh_transaction();
    SELECT now() - retention INTO cutoff FROM resilient.settings;
    IF resume_at IS NULL THEN
        SELECT max(channel) INTO resume_at FROM resilient.messages;
    END IF;

    WHILE resume_at IS NOT NULL LOOP
        CALL resilient.number(resume_at, has_unnumbered);  -- The channel may have no reader.
        CALL resilient.fresh_transaction();
        SELECT pruned_id INTO last_pruned_id FROM resilient.channels  -- NULL if none has expired
        WHERE channel = resume_at
          AND cutoff > (SELECT published_at FROM resilient.messages
                        WHERE channel = resume_at AND id > pruned_id ORDER BY id LIMIT 1)
        FOR UPDATE;

        -- Only a prefix of the channel is deleted, so pruned_id describes all that is missing.
        SELECT max(id) INTO last_expired_id
        FROM (SELECT id, max(published_at) OVER (ORDER BY id) AS latest_published_at
              FROM resilient.batch(resume_at, last_pruned_id)) oldest
        WHERE latest_published_at < cutoff
          AND id <= ALL (SELECT handled_id FROM resilient.readers WHERE channel = resume_at);

        IF last_expired_id IS NOT NULL THEN
            DELETE FROM resilient.messages
            WHERE channel = resume_at AND id > last_pruned_id AND id <= last_expired_id;
            UPDATE resilient.channels SET pruned_id = last_expired_id WHERE channel = resume_at;
        ELSIF NOT has_unnumbered THEN
            SELECT max(channel) INTO resume_at FROM resilient.messages WHERE channel < resume_at;
        END IF;
        EXIT WHEN clock_timestamp() > statement_timestamp() + make_interval(secs => seconds);
    END LOOP;
    COMMIT;
END $$;
