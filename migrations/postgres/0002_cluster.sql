ALTER TABLE nodes ADD COLUMN join_token_id text NOT NULL DEFAULT '';

-- What operators and breakers changed. Ids are UUIDv7, so the key is also the order in time.
CREATE TABLE changes (
    id      text PRIMARY KEY,
    at      timestamptz NOT NULL,
    made_by text        NOT NULL,
    action  text        NOT NULL,
    detail  text        NOT NULL,
    tenant  text        NOT NULL
);
CREATE INDEX changes_by_time ON changes (at);
