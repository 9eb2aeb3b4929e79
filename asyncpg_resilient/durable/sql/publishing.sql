-- Routines that add a message and wake its readers.

-- The NOTIFY channel of a durable channel. It differs from a plain channel of the same name.
CREATE OR REPLACE FUNCTION resilient.wake_channel(channel text) RETURNS text LANGUAGE sql STABLE
RETURN 'resilient_' || encode(sha224(convert_to(channel, 'UTF8')), 'base64');

-- Each name is schema-qualified, because a SET search_path clause would slow every publisher.
CREATE OR REPLACE FUNCTION resilient.publish(channel text, payload text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    -- resilient.get_scan_start requires that the xid is assigned before the seq.
    xid pg_catalog.xid8 := pg_catalog.pg_current_xact_id();
BEGIN
    IF pg_catalog.octet_length(channel) OPERATOR(pg_catalog.=) 0
    OR pg_catalog.octet_length(channel) OPERATOR(pg_catalog.>) 63 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'a channel name must have 1 to 63 bytes';
    END IF;
    INSERT INTO resilient.messages (channel, payload) VALUES (channel, payload);
    PERFORM pg_catalog.pg_notify(resilient.wake_channel(channel), '');
END $$;
