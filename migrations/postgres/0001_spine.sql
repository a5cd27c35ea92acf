-- Rows are never changed or deleted. A rollback adds one.
CREATE TABLE policy_versions (
    policy     text        NOT NULL,
    version    bigint      NOT NULL,
    source     text        NOT NULL,
    author     text        NOT NULL,
    message    text        NOT NULL,
    restores   bigint      NOT NULL,
    created_at timestamptz NOT NULL,
    PRIMARY KEY (policy, version)
);

-- What `pawlgate run` last read from its file, so that a restart does not undo a rollback.
CREATE TABLE watched_files (
    policy text PRIMARY KEY,
    path   text NOT NULL,
    source text NOT NULL
);

-- JSON arrays of MCP tool definitions, as text so that they keep their bytes.
CREATE TABLE pins (
    policy   text NOT NULL,
    upstream text NOT NULL,
    revision bigint NOT NULL,
    pinned   text NOT NULL,
    listed   text NOT NULL,
    PRIMARY KEY (policy, upstream)
);

CREATE TABLE nodes (
    id              text PRIMARY KEY,
    name            text        NOT NULL,
    policy          text        NOT NULL,
    software        text        NOT NULL,
    applied_version bigint      NOT NULL,
    nack            text        NOT NULL,
    last_seen       timestamptz NOT NULL
);

-- Call ids are UUIDv7, so the key is also the order in time.
CREATE TABLE decisions (
    call_id        uuid PRIMARY KEY,
    at             timestamptz NOT NULL,
    policy_version bigint      NOT NULL,
    repeats        bigint      NOT NULL,
    observed       boolean     NOT NULL,
    node           text        NOT NULL,
    policy         text        NOT NULL,
    door           text        NOT NULL,
    tenant         text        NOT NULL,
    user_id        text        NOT NULL,
    agent          text        NOT NULL,
    client         text        NOT NULL,
    conversation   text        NOT NULL,
    tool           text        NOT NULL,
    arguments      text        NOT NULL,
    set_args       text        NOT NULL,
    code           text        NOT NULL,
    rule           text        NOT NULL,
    message        text        NOT NULL,
    alerts         text        NOT NULL
);

-- Apart from the decision, because another node may report it, and sooner.
CREATE TABLE outcomes (
    call_id     uuid PRIMARY KEY,
    at          timestamptz NOT NULL,
    duration_us bigint      NOT NULL,
    status      text        NOT NULL,
    detail      text        NOT NULL
);
