//! What the overview reads: counts over time, and alerts.

use sqlx::{Result, query, query_as, query_scalar};

use super::{Store, on_pool, row::column};

impl Store {
    /// The beginning, the calls, the refusals and the tokens of each step from `since_us` on that has any.
    pub async fn activity(&self, tenant: &str, step_us: i64, since_us: i64) -> Result<Vec<(i64, i64, i64, i64)>> {
        let sql =
            "SELECT from_us, calls, refused, tokens FROM activity WHERE tenant = $1 AND step_us = $2 AND from_us >= $3";
        on_pool!(self, |pool| query_as(sql).bind(column(tenant)).bind(step_us).bind(since_us).fetch_all(pool).await)
    }

    /// One with the same id is passed over.
    pub async fn add_alert(&self, id: &str, at_us: i64, body: &str) -> Result<()> {
        let sql = "INSERT INTO alerts VALUES ($1, $2, $3) ON CONFLICT DO NOTHING";
        on_pool!(self, |pool| query(sql).bind(id).bind(at_us).bind(body).execute(pool).await.map(drop))
    }

    /// The ids and bodies of the latest, newest first.
    pub async fn alerts(&self, limit: i64) -> Result<Vec<(String, String)>> {
        on_pool!(self, |pool| query_as("SELECT id, body FROM alerts ORDER BY at_us DESC LIMIT $1")
            .bind(limit)
            .fetch_all(pool)
            .await)
    }

    /// Drops the counts that lie more than `steps` back, and the alerts from before `alerts_us`.
    pub async fn prune_activity(&self, now_us: i64, steps: i64, alerts_us: i64) -> Result<()> {
        on_pool!(self, |pool| {
            query("DELETE FROM activity WHERE from_us < $1 - $2 * step_us")
                .bind(now_us)
                .bind(steps)
                .execute(pool)
                .await?;
            query("DELETE FROM alerts WHERE at_us < $1").bind(alerts_us).execute(pool).await.map(drop)
        })
    }

    /// The time of the record that has `count` later ones before `until_us`, if there are so many.
    pub async fn time_behind(&self, count: u32, until_us: i64) -> Result<Option<i64>> {
        let found: Option<uuid::Uuid> = on_pool!(self, |pool| {
            let (mut transaction, sql) =
                (pool.begin().await?, "SELECT id FROM records WHERE id < $1 ORDER BY id DESC LIMIT 1 OFFSET $2");
            if matches!(self.0, super::Pool::Postgres(_)) {
                sqlx::raw_sql(super::search::BY_INDEX).execute(&mut *transaction).await?;
            }
            query_scalar(sql)
                .bind(super::row::first_id(until_us))
                .bind(i64::from(count))
                .persistent(false)
                .fetch_optional(&mut *transaction)
                .await?
        });
        Ok(found.map(super::row::id_time_us))
    }
}
