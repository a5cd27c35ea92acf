use sqlx::{Result, query, query_as};

use super::{Store, on_pool, outbox, text};

/// What [`Store::approvals`] looks for.
pub enum Wanted<'a> {
    Id(&'a str),
    /// The latest with this binding.
    Binding(&'a str),
    /// The latest so many of one tenant, or of all if that is empty, newest first.
    Latest {
        tenant: &'a str,
        only_pending: bool,
        limit: u32,
    },
    /// Some that need attention by this time.
    Due(i64),
}

#[derive(Clone, Default, sqlx::FromRow)]
pub struct ApprovalRow {
    pub id: String,
    pub generation: i64,
    pub revision: i64,
    pub state: String,
    pub due_us: i64,
    pub body: String,
}

macro_rules! select {
    ($rest:literal) => {
        query_as(concat!("SELECT id, generation, revision, state, due_us, body FROM approvals WHERE ", $rest))
    };
}

impl Store {
    pub async fn approvals(&self, wanted: Wanted<'_>) -> Result<Vec<ApprovalRow>> {
        on_pool!(self, |pool| {
            let select = match wanted {
                Wanted::Id(id) => select!("id = $1").bind(text(id)),
                Wanted::Binding(binding) => {
                    select!("binding = $1 ORDER BY generation DESC LIMIT 1").bind(text(binding))
                }
                Wanted::Latest { tenant, only_pending: true, limit } => {
                    select!("state = 'pending' AND $1 IN ('', tenant) ORDER BY id DESC LIMIT $2")
                        .bind(text(tenant))
                        .bind(i64::from(limit))
                }
                Wanted::Latest { tenant, limit, .. } => {
                    select!("$1 IN ('', tenant) ORDER BY id DESC LIMIT $2").bind(text(tenant)).bind(i64::from(limit))
                }
                Wanted::Due(now_us) => select!("due_us <= $1 ORDER BY due_us LIMIT 200").bind(now_us),
            };
            select.fetch_all(pool).await
        })
    }

    /// How many requests of a user are pending: in all, and in one conversation. `whose` is the policy,
    /// the tenant, the user and the conversation's key.
    pub async fn pending_approvals(&self, whose: [&str; 4], now_us: i64) -> Result<(i64, i64)> {
        let sql = "SELECT count(*), count(CASE WHEN conversation_key = $5 THEN 1 END) FROM approvals
                   WHERE state = 'pending' AND due_us > $1 AND policy = $2 AND tenant = $3 AND user_id = $4";
        on_pool!(self, |pool| {
            whose
                .into_iter()
                .fold(query_as(sql).bind(now_us), |select, value| select.bind(text(value)))
                .fetch_one(pool)
                .await
        })
    }

    /// Adds a request with its notice. Returns false if another of its binding and generation came first.
    pub async fn add_approval(&self, row: &ApprovalRow, binding: &str, whose: [&str; 4], notice: &str) -> Result<bool> {
        let sql = "INSERT INTO approvals (generation, due_us, revision, id, state, body, binding, policy, tenant, user_id, conversation_key)
                   VALUES ($1, $2, 0, $3, $4, $5, $6, $7, $8, $9, $10) ON CONFLICT DO NOTHING";
        let [policy, ..] = whose;
        on_pool!(self, |pool| {
            let mut transaction = pool.begin().await?;
            let (insert, texts) =
                (query(sql).bind(row.generation).bind(row.due_us), [row.id.as_str(), &row.state, &row.body, binding]);
            let insert = texts.into_iter().chain(whose).fold(insert, |insert, value| insert.bind(text(value)));
            if insert.execute(&mut *transaction).await?.rows_affected() == 0 {
                return Ok(false);
            }
            query(outbox::INSERT).bind(&row.id).bind(policy).bind(notice).execute(&mut *transaction).await?;
            transaction.commit().await.map(|()| true)
        })
    }

    /// Returns false if the row has changed since it was read.
    pub async fn update_approval(&self, row: &ApprovalRow) -> Result<bool> {
        let sql = "UPDATE approvals SET state = $1, due_us = $2, body = $3, revision = revision + 1 WHERE id = $4 AND revision = $5";
        on_pool!(self, |pool| {
            let update = query(sql).bind(&row.state).bind(row.due_us).bind(&row.body).bind(&row.id).bind(row.revision);
            Ok(update.execute(pool).await?.rows_affected() == 1)
        })
    }

    pub async fn delete_approval(&self, id: &str) -> Result<()> {
        on_pool!(self, |pool| query("DELETE FROM approvals WHERE id = $1").bind(id).execute(pool).await.map(drop))
    }
}
