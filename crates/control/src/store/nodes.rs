use api::Node;
use chrono::{DateTime, Utc};
use sqlx::{Result, query, query_as};

use super::{Store, on_pool, text, time};

impl Store {
    pub async fn save_node(&self, node: &Node) -> Result<()> {
        let sql = "INSERT INTO nodes (id, name, policy, software, applied_version, nack, last_seen, join_token_id)
                   VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
                   ON CONFLICT (id) DO UPDATE SET name = $2, software = $4, applied_version = $5, nack = $6, last_seen = $7";
        on_pool!(self, |pool| {
            let insert = query(sql).bind(&node.id).bind(text(&node.name)).bind(&node.policy).bind(text(&node.software));
            insert
                .bind(node.applied_version.cast_signed())
                .bind(text(&node.nack))
                .bind(time(node.last_seen_us))
                .bind(&node.join_token_id)
                .execute(pool)
                .await
                .map(drop)
        })
    }

    pub async fn forget_nodes(&self, last_seen_before_us: i64) -> Result<()> {
        on_pool!(self, |pool| query("DELETE FROM nodes WHERE last_seen < $1")
            .bind(time(last_seen_before_us))
            .execute(pool)
            .await
            .map(drop))
    }

    /// As they were last saved. None is marked live.
    pub async fn nodes(&self) -> Result<Vec<Node>> {
        let sql = "SELECT id, name, policy, software, applied_version, nack, last_seen, join_token_id FROM nodes";
        let rows = on_pool!(self, |pool| query_as(sql).fetch_all(pool).await?);
        let node = |(id, name, policy, software, applied, nack, last_seen, join_token_id): (
            _,
            _,
            _,
            _,
            i64,
            _,
            DateTime<Utc>,
            _,
        )| Node {
            id,
            name,
            policy,
            software,
            applied_version: applied.cast_unsigned(),
            nack,
            last_seen_us: last_seen.timestamp_micros(),
            join_token_id,
            ..Node::default()
        };
        Ok(rows.into_iter().map(node).collect())
    }
}
