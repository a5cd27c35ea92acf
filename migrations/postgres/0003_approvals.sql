ALTER TABLE decisions ADD COLUMN approval_id text NOT NULL DEFAULT '';
CREATE INDEX decisions_by_conversation ON decisions (conversation, call_id);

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
