-- The tables of ../postgres, which explains them.
CREATE TABLE policy_versions (
    policy     text        NOT NULL,
    version    integer     NOT NULL,
    source     text        NOT NULL,
    author     text        NOT NULL,
    message    text        NOT NULL,
    restores   integer     NOT NULL,
    shadow     boolean     NOT NULL,
    canary     integer     NOT NULL,
    created_at text        NOT NULL,
    PRIMARY KEY (policy, version)
);

CREATE TABLE watched_files (
    policy text PRIMARY KEY,
    path   text NOT NULL,
    source text NOT NULL
);

CREATE TABLE pins (
    policy   text NOT NULL,
    upstream text NOT NULL,
    revision integer NOT NULL,
    pinned   text NOT NULL,
    listed   text NOT NULL,
    PRIMARY KEY (policy, upstream)
);

CREATE TABLE nodes (
    id              text PRIMARY KEY,
    name            text        NOT NULL,
    policy          text        NOT NULL,
    software        text        NOT NULL,
    applied_version integer     NOT NULL,
    nack            text        NOT NULL,
    last_seen       text        NOT NULL,
    join_token_id   text        NOT NULL
);

CREATE TABLE approvals (
    id               text PRIMARY KEY,
    binding          text   NOT NULL,
    generation       bigint NOT NULL,
    policy           text   NOT NULL,
    tenant           text   NOT NULL,
    user_id          text   NOT NULL,
    conversation_key text   NOT NULL,
    state            text   NOT NULL,
    due_us           bigint NOT NULL,
    revision         bigint NOT NULL,
    body             text   NOT NULL,
    UNIQUE (binding, generation)
);
CREATE INDEX approvals_by_due ON approvals (due_us);
CREATE INDEX approvals_pending ON approvals (tenant, user_id) WHERE state = 'pending';

CREATE TABLE outbox (
    id       text PRIMARY KEY,
    policy   text   NOT NULL,
    due_us   bigint NOT NULL,
    attempts bigint NOT NULL,
    body     text   NOT NULL
);
CREATE INDEX outbox_by_due ON outbox (due_us);

CREATE TABLE records (
    part         bigint NOT NULL,
    batch        bigint NOT NULL,
    at_us        bigint NOT NULL,
    thread       bigint NOT NULL,
    id           blob   NOT NULL,
    trace        blob,
    kind         text   NOT NULL,
    tenant       text   NOT NULL,
    user_id      text   NOT NULL,
    agent        text   NOT NULL,
    conversation text   NOT NULL,
    tool         text   NOT NULL,
    code         text   NOT NULL,
    body         blob   NOT NULL
);
CREATE INDEX records_by_id ON records (id);
CREATE INDEX records_by_thread ON records (thread, id);
CREATE INDEX records_by_code ON records (code, id) WHERE code <> '';
CREATE INDEX records_by_trace ON records (trace) WHERE trace IS NOT NULL;

CREATE TABLE audit_parts (
    part       bigint PRIMARY KEY,
    policy     text    NOT NULL,
    is_present boolean NOT NULL,
    head       text    NOT NULL
);

CREATE TABLE audit_batches (
    part      bigint NOT NULL,
    number    bigint NOT NULL,
    batch     bigint NOT NULL,
    records   bigint NOT NULL,
    from_us   bigint NOT NULL,
    to_us     bigint NOT NULL,
    digest    blob   NOT NULL,
    signature blob   NOT NULL,
    PRIMARY KEY (part, number)
);

CREATE TABLE audit_runs (
    run     bigint PRIMARY KEY,
    last_us bigint NOT NULL,
    state   text   NOT NULL
);

CREATE TABLE canary_tallies (
    policy  text   NOT NULL,
    canary  bigint NOT NULL,
    version bigint NOT NULL,
    calls   bigint NOT NULL,
    refused bigint NOT NULL,
    PRIMARY KEY (policy, canary, version)
);

CREATE TABLE activity (
    tenant  text   NOT NULL,
    step_us bigint NOT NULL,
    from_us bigint NOT NULL,
    calls   bigint NOT NULL,
    refused bigint NOT NULL,
    tokens  bigint NOT NULL,
    PRIMARY KEY (tenant, step_us, from_us)
);

CREATE TABLE alerts (
    id    text PRIMARY KEY,
    at_us bigint NOT NULL,
    body  text   NOT NULL
);
CREATE INDEX alerts_by_time ON alerts (at_us);
