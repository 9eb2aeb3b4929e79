-- Routines that return a channel's messages, or detect that some are missing.

-- The messages after an id: at most 5,000, and no more once their payloads total 1 MiB.
CREATE OR REPLACE FUNCTION resilient.batch(the_channel text, after_id bigint)
RETURNS TABLE (id bigint, payload text, published_at timestamptz) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT id, payload, published_at
    FROM (SELECT id, payload, published_at,
                 sum(octet_length(payload)) OVER (ORDER BY id ROWS UNBOUNDED PRECEDING) AS total
          FROM resilient.messages WHERE channel = the_channel AND id > after_id
          ORDER BY id LIMIT 5000) next
    WHERE total - octet_length(payload) < 1024 * 1024;
END;

-- Checks the batch from `first_id` to `final_id`, both NULL if it is empty, and returns a `gap` if
-- messages after `after_id` are missing. The batch must then be discarded. The next read continues
-- from `reached_id`. If `after_id` is NULL, that is the end of the channel.
--
-- Call it after the batch was read, so that it detects any pruning that affected the batch.
CREATE FUNCTION resilient.check_batch(
    the_channel text, after_id bigint, first_id bigint, final_id bigint,
    OUT reached_id bigint, INOUT more boolean, OUT gap text
) LANGUAGE plpgsql AS $$
DECLARE
    last_assigned_id bigint;
    last_pruned_id bigint;
    existing_id bigint;  -- the highest id up to after_id that exists or was pruned
BEGIN
    SELECT resilient.get_last_id(state), pruned_id,
           (SELECT id FROM resilient.messages WHERE channel = the_channel
            AND id > pruned_id AND id <= after_id ORDER BY id DESC LIMIT 1)
    INTO last_assigned_id, last_pruned_id, existing_id
    FROM resilient.channels state WHERE channel = the_channel;
    existing_id := coalesce(existing_id, last_pruned_id, 0);

    IF after_id <> existing_id AND after_id IS DISTINCT FROM first_id - 1 THEN
        gap := CASE WHEN after_id < last_pruned_id THEN 'pruned' ELSE 'failover' END;
        reached_id := existing_id;
        more := true;
    ELSE
        reached_id := coalesce(final_id, after_id, last_assigned_id, 0);
        more := more OR coalesce(final_id < last_assigned_id, false);
    END IF;
END $$;

-- The interface of format 1: the next batch after `after_id` as arrays, or a `gap`.
CREATE OR REPLACE PROCEDURE resilient.read(
    the_channel text, after_id bigint,
    OUT reached_id bigint, OUT more boolean, OUT gap text,
    OUT ids bigint[], OUT payloads text[], OUT times timestamptz[]
) LANGUAGE plpgsql AS $$
BEGIN
    CALL resilient.number(the_channel, more);
    CALL resilient.fresh_transaction();
    SELECT array_agg(id), array_agg(payload), array_agg(published_at), max(id)
    INTO ids, payloads, times, reached_id
    FROM (SELECT * FROM resilient.batch(the_channel, after_id) ORDER BY id) ordered;
    SELECT checked.* INTO reached_id, more, gap
    FROM resilient.check_batch(the_channel, after_id, ids[1], reached_id, more) checked;
    IF gap IS NOT NULL THEN
        SELECT NULL, NULL, NULL INTO ids, payloads, times;
    END IF;
END $$;

-- Converts text to UTF-8. The bytes of a character without a UTF-8 equivalent become \xNN escapes.
CREATE FUNCTION resilient.convert_to_utf8(source text) RETURNS bytea LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN convert_to(source, 'UTF8');
EXCEPTION WHEN untranslatable_character OR character_not_in_repertoire THEN
    IF length(source) > 1 THEN
        RETURN resilient.convert_to_utf8(left(source, length(source) / 2))
            || resilient.convert_to_utf8(substr(source, length(source) / 2 + 1));
    END IF;
    RETURN convert_to(
        regexp_replace(encode(convert_to(source, 'SQL_ASCII'), 'hex'), '..', E'\\\\x\\&', 'g'),
        'UTF8');
END $$;

-- Returns the server's history, and the next batch after `after_id` or a `gap_reason`. Unlike a
-- text or array result, bytea depends neither on a payload's validity nor on the client's codecs.
CREATE PROCEDURE resilient.read_packed(
    channel_name text, after_id bigint,
    OUT reached_id bigint, OUT has_more boolean, OUT gap_reason text,
    OUT installation_id bigint, OUT timeline integer,
    OUT packed_headers bytea,  -- id and published_at of each message, in binary format
    OUT packed_payloads bytea  -- separated by zero bytes; UTF-8, but not validated
) LANGUAGE plpgsql AS $$
DECLARE
    first_id bigint;
    checked pg_catalog.record;
    database_encoding pg_catalog.text := pg_catalog.getdatabaseencoding();
BEGIN
    CALL resilient.number(channel_name, has_more);
    CALL resilient.fresh_transaction();
    SELECT min(id), max(id),
           string_agg(int8send(id) || timestamptz_send(published_at), ''),
           string_agg(CASE database_encoding WHEN 'UTF8' THEN textsend(payload)
                                             WHEN 'SQL_ASCII' THEN convert_to(payload, 'SQL_ASCII')
                                             ELSE resilient.convert_to_utf8(payload) END,
                      decode('00', 'hex'))
    INTO first_id, reached_id, packed_headers, packed_payloads
    FROM (SELECT * FROM resilient.batch(channel_name, after_id) ORDER BY id) ordered;

    checked := resilient.check_batch(channel_name, after_id, first_id, reached_id, has_more);
    reached_id := checked.reached_id;
    has_more := checked.more;
    gap_reason := checked.gap;
    IF gap_reason IS NOT NULL THEN
        SELECT NULL, NULL INTO packed_headers, packed_payloads;
    END IF;
    installation_id := resilient.get_installation_id();
    timeline := resilient.timeline();
END $$;

-- Returns what a new reader needs: the NOTIFY channel, and the history of its start position.
-- `timeline` is 0 if `after_id` was assigned before a failover.
CREATE FUNCTION resilient.describe_position(
    channel_name text, after_id bigint,
    OUT wake_channel text, OUT installation_id bigint, OUT timeline integer
) LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    state resilient.channels;
BEGIN
    wake_channel := resilient.wake_channel(channel_name);
    installation_id := resilient.get_installation_id();
    timeline := resilient.timeline();
    SELECT * INTO state FROM resilient.channels WHERE channel = channel_name;
    IF state.timeline < timeline THEN
        state.failover_id := resilient.get_last_id(state);
    END IF;
    IF after_id BETWEEN 1 AND state.failover_id THEN
        timeline := 0;
    END IF;
END $$;
