use std::{borrow::Cow, sync::Arc};

use api::{AuditedCall, Decision, ExportAuditRequest, Outcome};
use chrono::{DateTime, Utc};
use futures_util::{Stream, stream};
use sqlx::{PgPool, Result, SqlitePool, query, query_as};
use uuid::Uuid;

use super::{Pool, Store, on_pool, text, time};

/// With arguments of at most 64 KiB, a page stays well within a message.
const PAGE: i64 = 500;

/// The text columns of `decisions`, in their order.
fn texts<'a>((node, decision): &'a (Arc<str>, Decision)) -> [Cow<'a, str>; 16] {
    let Decision {
        policy,
        door,
        tenant,
        user,
        agent,
        client,
        conversation,
        tool,
        arguments,
        set_args,
        code,
        rule,
        message,
        alerts,
        approval_id,
        ..
    } = decision;
    let mut texts = [
        &**node,
        policy,
        door,
        tenant,
        user,
        agent,
        client,
        conversation,
        tool,
        arguments,
        set_args,
        code,
        rule,
        message,
        "",
        approval_id,
    ]
    .map(text);
    let [.., joined, _] = &mut texts;
    *joined = text(&alerts.join("\n")).into_owned().into();
    texts
}

fn id(bytes: &[u8]) -> Uuid {
    Uuid::from_slice(bytes).unwrap_or_default()
}

#[derive(sqlx::FromRow)]
struct CallRow {
    call_id: Uuid,
    at: DateTime<Utc>,
    policy_version: i64,
    repeats: i64,
    observed: bool,
    node: String,
    policy: String,
    door: String,
    tenant: String,
    user_id: String,
    agent: String,
    client: String,
    conversation: String,
    tool: String,
    arguments: String,
    set_args: String,
    code: String,
    rule: String,
    message: String,
    alerts: String,
    approval_id: String,
    ended_at: Option<DateTime<Utc>>,
    duration_us: Option<i64>,
    status: Option<String>,
    detail: Option<String>,
}

impl Store {
    /// A record that is there already is passed over, so a batch may be saved twice.
    pub async fn save_records(&self, decisions: &[(Arc<str>, Decision)], outcomes: &[Outcome]) -> Result<()> {
        match &self.0 {
            Pool::Postgres(pool) => save_as_arrays(pool, decisions, outcomes).await,
            Pool::Sqlite(pool) => save_by_row(pool, decisions, outcomes).await,
        }
    }

    /// The calls that match `filter`, oldest first, a page at a time. No connection is held between pages.
    pub fn calls(&self, filter: ExportAuditRequest) -> impl Stream<Item = Result<Vec<AuditedCall>>> + use<> {
        // An id holds the time to the millisecond, from just before the decision's own.
        let before = |micros: i64, slack_ms: i64| {
            Uuid::from_u128(u128::from((micros / 1000 + slack_ms).clamp(0, 1 << 47).cast_unsigned()) << 80)
        };
        let until_us = if filter.until_us == 0 { i64::MAX } else { filter.until_us };
        let (first, last) = (before(filter.since_us, -60_000), before(until_us, 60_000));
        stream::try_unfold(
            (self.clone(), ExportAuditRequest { until_us, ..filter }, first),
            move |(store, filter, after)| async move {
                let rows = store.page(&filter, after, last).await?;
                let after = rows.last().map(|row| row.call_id);
                Ok(after.map(|after| (rows.into_iter().map(AuditedCall::from).collect(), (store, filter, after))))
            },
        )
    }

    /// The latest 50 calls of a request's conversation, oldest first.
    pub async fn conversation_of(&self, approval: &api::Approval) -> Result<Vec<AuditedCall>> {
        let sql = "SELECT d.*, o.at AS ended_at, o.duration_us, o.status, o.detail
                   FROM (SELECT * FROM decisions WHERE conversation = $1 AND policy = $2 AND tenant = $3 AND user_id = $4
                           AND (conversation <> '' OR agent = $5) AND approval_id <> $6 AND at <= $7
                         ORDER BY call_id DESC LIMIT 50) d
                   LEFT JOIN outcomes o ON o.call_id = d.call_id ORDER BY d.call_id";
        let api::Approval { conversation, policy, tenant, user, agent, id, expires_at_us, .. } = approval;
        let rows: Vec<CallRow> = on_pool!(self, |pool| {
            let wanted = [conversation, policy, tenant, user, agent, id].into_iter();
            wanted
                .fold(query_as(sql), |select, value| select.bind(text(value)))
                .bind(time(*expires_at_us))
                .fetch_all(pool)
                .await?
        });
        Ok(rows.into_iter().map(AuditedCall::from).collect())
    }

    async fn page(&self, filter: &ExportAuditRequest, after: Uuid, before: Uuid) -> Result<Vec<CallRow>> {
        // The join comes after the limit, so that a page costs the same wherever it lies.
        let sql = "SELECT d.*, o.at AS ended_at, o.duration_us, o.status, o.detail
                   FROM (SELECT * FROM decisions WHERE call_id > $1 AND call_id < $2 AND at >= $3 AND at < $4
                           AND $5 IN ('', policy) AND $6 IN ('', tenant) AND $7 IN ('', user_id)
                           AND $8 IN ('', tool) AND $9 IN ('', conversation)
                         ORDER BY call_id LIMIT $10) d
                   LEFT JOIN outcomes o ON o.call_id = d.call_id AND o.call_id > $1 ORDER BY d.call_id";
        let wanted = [&filter.policy, &filter.tenant, &filter.user, &filter.tool, &filter.conversation];
        on_pool!(self, |pool| {
            let select = query_as(sql).bind(after).bind(before).bind(time(filter.since_us)).bind(time(filter.until_us));
            wanted.into_iter().fold(select, |select, value| select.bind(text(value))).bind(PAGE).fetch_all(pool).await
        })
    }
}

async fn save_as_arrays(pool: &PgPool, decisions: &[(Arc<str>, Decision)], outcomes: &[Outcome]) -> Result<()> {
    fn column<'a, Row, T>(rows: &'a [Row], field: impl Fn(&'a Row) -> T) -> Vec<T> {
        rows.iter().map(field).collect()
    }
    let mut transaction = pool.begin().await?;
    let sql = "INSERT INTO decisions SELECT * FROM unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21)
               ON CONFLICT DO NOTHING";
    let mut insert = query(sql)
        .bind(column(decisions, |(_, it)| id(&it.call_id)))
        .bind(column(decisions, |(_, it)| time(it.at_us)))
        .bind(column(decisions, |(_, it)| it.policy_version.cast_signed()))
        .bind(column(decisions, |(_, it)| it.repeats.cast_signed()))
        .bind(column(decisions, |(_, it)| it.observed));
    let rows = column(decisions, texts);
    for index in 0..rows.first().map_or(16, |row| row.len()) {
        insert = insert.bind(column(&rows, |row| row.get(index).map_or("", AsRef::as_ref)));
    }
    insert.execute(&mut *transaction).await?;
    query("INSERT INTO outcomes SELECT * FROM unnest($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING")
        .bind(column(outcomes, |it| id(&it.call_id)))
        .bind(column(outcomes, |it| time(it.at_us)))
        .bind(column(outcomes, |it| it.duration_us))
        .bind(column(outcomes, |it| text(&it.status)))
        .bind(column(outcomes, |it| text(&it.detail)))
        .execute(&mut *transaction)
        .await?;
    transaction.commit().await
}

async fn save_by_row(pool: &SqlitePool, decisions: &[(Arc<str>, Decision)], outcomes: &[Outcome]) -> Result<()> {
    // Each statement is a trip to SQLite's thread, so it carries as many rows as it may have values for.
    const ROWS: usize = 1000;
    let mut transaction = pool.begin().await?;
    for rows in decisions.chunks(ROWS) {
        let mut insert = sqlx::QueryBuilder::new("INSERT OR IGNORE INTO decisions ");
        insert.push_values(rows, |mut values, row @ (_, it)| {
            values
                .push_bind(id(&it.call_id))
                .push_bind(time(it.at_us))
                .push_bind(it.policy_version.cast_signed())
                .push_bind(it.repeats.cast_signed())
                .push_bind(it.observed);
            for text in texts(row) {
                values.push_bind(text);
            }
        });
        insert.build().persistent(false).execute(&mut *transaction).await?;
    }
    for rows in outcomes.chunks(ROWS) {
        let mut insert = sqlx::QueryBuilder::new("INSERT OR IGNORE INTO outcomes ");
        insert.push_values(rows, |mut values, it| {
            values.push_bind(id(&it.call_id)).push_bind(time(it.at_us)).push_bind(it.duration_us);
            values.push_bind(text(&it.status)).push_bind(text(&it.detail));
        });
        insert.build().persistent(false).execute(&mut *transaction).await?;
    }
    transaction.commit().await
}

impl From<CallRow> for AuditedCall {
    fn from(row: CallRow) -> Self {
        let call_id = prost::bytes::Bytes::copy_from_slice(row.call_id.as_bytes());
        let outcome = row.status.map(|status| Outcome {
            call_id: call_id.clone(),
            at_us: row.ended_at.unwrap_or_default().timestamp_micros(),
            status,
            duration_us: row.duration_us.unwrap_or_default(),
            detail: row.detail.unwrap_or_default(),
        });
        let decision = Decision {
            call_id,
            at_us: row.at.timestamp_micros(),
            policy: row.policy,
            policy_version: row.policy_version.cast_unsigned(),
            door: row.door,
            tenant: row.tenant,
            user: row.user_id,
            agent: row.agent,
            client: row.client,
            conversation: row.conversation,
            tool: row.tool,
            arguments: row.arguments,
            set_args: row.set_args,
            code: row.code,
            rule: row.rule,
            message: row.message,
            repeats: row.repeats.cast_unsigned(),
            observed: row.observed,
            approval_id: row.approval_id,
            alerts: row.alerts.lines().map(String::from).collect(),
        };
        Self { node: row.node, decision: Some(decision), outcome }
    }
}
