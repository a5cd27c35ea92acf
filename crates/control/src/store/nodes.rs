use api::Node;
use chrono::{DateTime, Utc};
use sqlx::{Result, query, query_as};

use super::{Store, on_pool, text, time};

impl Store {
    pub async fn save_node(&self, node: &Node) -> Result<()> {
        let sql = "INSERT INTO nodes (id, name, policy, software, applied_version, nack, last_seen) VALUES ($1, $2, $3, $4, $5, $6, $7)
                   ON CONFLICT (id) DO UPDATE SET name = $2, software = $4, applied_version = $5, nack = $6, last_seen = $7";
        on_pool!(self, |pool| {
            let insert = query(sql).bind(&node.id).bind(text(&node.name)).bind(&node.policy).bind(text(&node.software));
            insert
                .bind(node.applied_version.cast_signed())
                .bind(text(&node.nack))
                .bind(time(node.last_seen_us))
                .execute(pool)
                .await
                .map(drop)
        })
    }

    /// As they were last saved. None is marked live.
    pub async fn nodes(&self) -> Result<Vec<Node>> {
        let sql = "SELECT id, name, policy, software, applied_version, nack, last_seen FROM nodes";
        let rows = on_pool!(self, |pool| query_as(sql).fetch_all(pool).await?);
        let node = |(id, name, policy, software, applied, nack, last_seen): (_, _, _, _, i64, _, DateTime<Utc>)| Node {
            id,
            name,
            policy,
            software,
            live: false,
            applied_version: applied.cast_unsigned(),
            nack,
            last_seen_us: last_seen.timestamp_micros(),
        };
        Ok(rows.into_iter().map(node).collect())
    }
}
