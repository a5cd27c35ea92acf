use sqlx::{Result, query, query_as};

use super::{Store, on_pool};

pub(super) const INSERT: &str =
    "INSERT INTO outbox (id, policy, body, due_us, attempts) VALUES ($1, $2, $3, 0, 0) ON CONFLICT DO NOTHING";

impl Store {
    /// One with the same id is passed over.
    pub async fn add_notice(&self, id: &str, policy: &str, body: &str) -> Result<()> {
        on_pool!(self, |pool| query(INSERT).bind(id).bind(policy).bind(body).execute(pool).await.map(drop))
    }

    /// Takes some of a policy's notices that are due, until `until_us`. Gives each one's id, attempts and body.
    pub async fn lease_notices(&self, policy: &str, now_us: i64, until_us: i64) -> Result<Vec<(String, i64, String)>> {
        let sql = "UPDATE outbox SET due_us = $3, attempts = attempts + 1
                   WHERE due_us <= $2 AND id IN (SELECT id FROM outbox WHERE policy = $1 AND due_us <= $2 ORDER BY attempts LIMIT 8)
                   RETURNING id, attempts, body";
        on_pool!(self, |pool| query_as(sql).bind(policy).bind(now_us).bind(until_us).fetch_all(pool).await)
    }

    pub async fn postpone_notice(&self, id: &str, due_us: i64, body: &str) -> Result<()> {
        let sql = "UPDATE outbox SET due_us = $2, body = $3 WHERE id = $1";
        on_pool!(self, |pool| query(sql).bind(id).bind(due_us).bind(body).execute(pool).await.map(drop))
    }

    pub async fn delete_notice(&self, id: &str) -> Result<()> {
        on_pool!(self, |pool| query("DELETE FROM outbox WHERE id = $1").bind(id).execute(pool).await.map(drop))
    }
}
