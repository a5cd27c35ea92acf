-- The tables of ../postgres, which explains them.
CREATE TABLE policy_versions (
    policy     text        NOT NULL,
    version    integer     NOT NULL,
    source     text        NOT NULL,
    author     text        NOT NULL,
    message    text        NOT NULL,
    restores   integer     NOT NULL,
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
    last_seen       text        NOT NULL
);

CREATE TABLE decisions (
    call_id        blob PRIMARY KEY,
    at             text        NOT NULL,
    policy_version integer     NOT NULL,
    repeats        integer     NOT NULL,
    observed       integer     NOT NULL,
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

CREATE TABLE outcomes (
    call_id     blob PRIMARY KEY,
    at          text        NOT NULL,
    duration_us integer     NOT NULL,
    status      text        NOT NULL,
    detail      text        NOT NULL
);
