-- Rows are never changed or deleted. A rollback adds one.
CREATE TABLE policy_versions (
    policy     text        NOT NULL,
    version    bigint      NOT NULL,
    source     text        NOT NULL,
    author     text        NOT NULL,
    message    text        NOT NULL,
    restores   bigint      NOT NULL,
    shadow     boolean     NOT NULL,
    canary     bigint      NOT NULL,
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
    last_seen       timestamptz NOT NULL,
    join_token_id   text        NOT NULL
);

-- `body` is an encrypted Filing; the other columns are for finding it. Times are in microseconds.
CREATE TABLE approvals (
    id               text PRIMARY KEY,
    binding          text   NOT NULL,
    generation       bigint NOT NULL,
    policy           text   NOT NULL,
    tenant           text   NOT NULL,
    user_id          text   NOT NULL,
    conversation_key text   NOT NULL,
    state            text   NOT NULL,
    -- When it next needs attention: to expire, to be sent, or to be deleted.
    due_us           bigint NOT NULL,
    revision         bigint NOT NULL,
    body             text   NOT NULL,
    UNIQUE (binding, generation)
);
CREATE INDEX approvals_by_due ON approvals (due_us);
CREATE INDEX approvals_pending ON approvals (tenant, user_id) WHERE state = 'pending';

-- Notices for webhooks. One that is delivered stays a while without its body, so that it is not sent twice.
CREATE TABLE outbox (
    id       text PRIMARY KEY,
    policy   text   NOT NULL,
    due_us   bigint NOT NULL,
    attempts bigint NOT NULL,
    body     text   NOT NULL
);
CREATE INDEX outbox_by_due ON outbox (due_us);

-- One row a call, entry or change, and one for an outcome that came apart from its call. `body` is a
-- pawlgate.v1.Audited; the other columns are for finding it. Ids are UUIDv7, so they are also the order in time.
-- A part is one day of one policy. Nothing is unique here: `audit_runs` keeps repeats out.
CREATE TABLE records (
    part         bigint NOT NULL,
    batch        bigint NOT NULL,
    at_us        bigint NOT NULL,
    thread       bigint NOT NULL,
    id           uuid   NOT NULL,
    trace        uuid,
    kind         text   NOT NULL,
    tenant       text   NOT NULL,
    user_id      text   NOT NULL,
    agent        text   NOT NULL,
    conversation text   NOT NULL,
    tool         text   NOT NULL,
    code         text   NOT NULL,
    body         bytea  NOT NULL
) PARTITION BY LIST (part);
CREATE INDEX records_by_id ON records (id);
-- `thread` is a hash of the conversation.
CREATE INDEX records_by_thread ON records (thread, id);
CREATE INDEX records_by_code ON records (code, id) WHERE code <> '';
CREATE INDEX records_by_trace ON records (trace) WHERE trace IS NOT NULL;

-- `head` is the signed end of the part's chain. The row stays when retention drops the records.
CREATE TABLE audit_parts (
    part       bigint PRIMARY KEY,
    policy     text    NOT NULL,
    is_present boolean NOT NULL,
    head       text    NOT NULL
);

-- The chain: one row for the records that were stored together. Its signature covers the one before.
CREATE TABLE audit_batches (
    part      bigint NOT NULL,
    number    bigint NOT NULL,
    batch     bigint NOT NULL,
    records   bigint NOT NULL,
    from_us   bigint NOT NULL,
    to_us     bigint NOT NULL,
    digest    bytea  NOT NULL,
    signature bytea  NOT NULL,
    PRIMARY KEY (part, number)
);

-- For each run of each node, signed: which of its records are stored, and whether it has closed.
CREATE TABLE audit_runs (
    run     bigint PRIMARY KEY,
    last_us bigint NOT NULL,
    state   text   NOT NULL
);

-- The calls that each version decided while `canary` was on canary.
CREATE TABLE canary_tallies (
    policy  text   NOT NULL,
    canary  bigint NOT NULL,
    version bigint NOT NULL,
    calls   bigint NOT NULL,
    refused bigint NOT NULL,
    PRIMARY KEY (policy, canary, version)
);

-- Counts for charts, at three lengths of step. The empty tenant stands for all.
CREATE TABLE activity (
    tenant  text   NOT NULL,
    step_us bigint NOT NULL,
    from_us bigint NOT NULL,
    calls   bigint NOT NULL,
    refused bigint NOT NULL,
    tokens  bigint NOT NULL,
    PRIMARY KEY (tenant, step_us, from_us)
);

-- `body` is an encrypted Notice.
CREATE TABLE alerts (
    id    text PRIMARY KEY,
    at_us bigint NOT NULL,
    body  text   NOT NULL
);
CREATE INDEX alerts_by_time ON alerts (at_us);
