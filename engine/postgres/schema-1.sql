-- Callboard's inbox and outbox, format 1. It creates them in the first schema of the search path.

-- One row for each message that a subscription has handled.
CREATE TABLE callboard_inbox (
    app text COLLATE "C" NOT NULL,
    subscription text COLLATE "C" NOT NULL,
    message text COLLATE "C" NOT NULL,
    handled_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (app, subscription, message)
);
CREATE INDEX callboard_inbox_age ON callboard_inbox (app, handled_at);
COMMENT ON TABLE callboard_inbox IS 'callboard format 1';

-- One row for each message that its broker has not yet confirmed.
CREATE TABLE callboard_outbox (
    app text COLLATE "C" NOT NULL,
    id bigint GENERATED ALWAYS AS IDENTITY,
    key bigint,
    broker text NOT NULL,
    destination text NOT NULL,
    envelope text NOT NULL,
    payload bytea NOT NULL,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    added_at_commit boolean NOT NULL DEFAULT false,
    failures integer NOT NULL DEFAULT 0,
    last_error text,
    retry_at timestamptz,
    PRIMARY KEY (app, id)
);
CREATE INDEX callboard_outbox_failed ON callboard_outbox (app, retry_at) WHERE retry_at IS NOT NULL;
COMMENT ON TABLE callboard_outbox IS 'callboard format 1';

-- A row that was added in the middle of a transaction gets a new id as that commits, when it holds
-- all its locks. So ids follow the order in which transactions changed the same rows.
-- The table is mostly empty when it is analysed, which must not lead to a full scan for each row.
CREATE FUNCTION callboard_outbox_commit() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off AS $$
BEGIN
    UPDATE callboard_outbox SET id = DEFAULT WHERE app = NEW.app AND id = NEW.id;
    PERFORM pg_notify('callboard_outbox', NEW.app);
    RETURN NULL;
END
$$;
CREATE CONSTRAINT TRIGGER callboard_outbox_commit AFTER INSERT ON callboard_outbox
DEFERRABLE INITIALLY DEFERRED FOR EACH ROW WHEN (NOT NEW.added_at_commit)
EXECUTE FUNCTION callboard_outbox_commit();
