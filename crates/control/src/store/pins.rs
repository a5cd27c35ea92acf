use super::{Store, on_pool, text};
use api::ChangedTools;

use sqlx::{Result, query, query_as, query_scalar};

impl Store {
    /// Notes what an upstream lists now. Its first listing becomes its pin. Returns whether this is news of a difference from that.
    pub async fn save_listing(&self, policy: &str, upstream: &str, tools: &str) -> Result<bool> {
        let sql = "INSERT INTO pins (policy, upstream, revision, pinned, listed) VALUES ($1, $2, 1, $3, $3)
                   ON CONFLICT (policy, upstream) DO UPDATE SET listed = $3 WHERE pins.listed <> $3 RETURNING listed <> pinned";
        Ok(on_pool!(self, |pool| query_scalar(sql)
            .bind(policy)
            .bind(text(upstream))
            .bind(tools)
            .fetch_all(pool)
            .await?)
        .pop()
        .unwrap_or(false))
    }

    pub async fn pin(&self, policy: &str, upstream: &str, tools: &str) -> Result<()> {
        let sql = "UPDATE pins SET pinned = $3, revision = revision + 1 WHERE policy = $1 AND upstream = $2";
        on_pool!(self, |pool| query(sql).bind(policy).bind(upstream).bind(tools).execute(pool).await.map(drop))
    }

    pub async fn pins(&self, policy: &str) -> Result<Vec<ChangedTools>> {
        let sql = "SELECT upstream, pinned, listed FROM pins WHERE policy = $1 ORDER BY upstream";
        let rows: Vec<(String, String, String)> =
            on_pool!(self, |pool| query_as(sql).bind(policy).fetch_all(pool).await?);
        Ok(rows.into_iter().map(|(upstream, pinned, listed)| ChangedTools { upstream, pinned, listed }).collect())
    }

    /// Changes whenever a pin does, and is cheap to read.
    pub async fn pin_revisions(&self, policy: &str) -> Result<Vec<(String, i64)>> {
        let sql = "SELECT upstream, revision FROM pins WHERE policy = $1 ORDER BY upstream";
        on_pool!(self, |pool| query_as(sql).bind(policy).fetch_all(pool).await)
    }
}
