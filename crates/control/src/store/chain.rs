//! Parts, their chains, and runs.

use futures_util::TryStreamExt;
use sqlx::{AssertSqlSafe, QueryBuilder, Result, query, query_as, query_scalar};

use super::{Part, Pool, Row, Store, on_pool};

#[derive(sqlx::FromRow)]
pub struct PartRow {
    pub part: i64,
    pub policy: String,
    pub is_present: bool,
    pub head: String,
}

/// A row of `audit_batches`.
#[derive(Clone, Default, sqlx::FromRow)]
pub struct Link {
    /// From 1, within its part.
    pub number: i64,
    pub batch: i64,
    pub records: i64,
    pub from_us: i64,
    pub to_us: i64,
    pub digest: Vec<u8>,
    pub signature: Vec<u8>,
}

impl Store {
    /// Oldest first.
    pub async fn parts(&self) -> Result<Vec<PartRow>> {
        on_pool!(self, |pool| query_as("SELECT * FROM audit_parts ORDER BY part").fetch_all(pool).await)
    }

    /// Makes `part` ready for records. A new one gets `head`.
    pub async fn open_part(&self, part: Part, policy: &str, head: &str) -> Result<()> {
        if let Pool::Postgres(pool) = &self.0 {
            // Compressing a row costs more than all else, so only one that does not fit in a page is.
            let sql = format!(
                "CREATE TABLE IF NOT EXISTS records_{0} PARTITION OF records FOR VALUES IN ({0}) WITH (toast_tuple_target = 8160)",
                part.0
            );
            let create = || query(AssertSqlSafe(sql.clone())).execute(pool);
            // Of two nodes that make it at once, one fails.
            if create().await.is_err() {
                create().await?;
            }
        }
        let sql =
            "INSERT INTO audit_parts VALUES ($1, $2, true, $3) ON CONFLICT (part) DO UPDATE SET is_present = true";
        on_pool!(self, |pool| query(sql).bind(part.0).bind(policy).bind(head).execute(pool).await.map(drop))
    }

    /// Drops the records and the chain of `part`. `expire` turns its head into the one that says so.
    pub async fn drop_part(&self, part: Part, expire: impl Fn(&str) -> String) -> Result<()> {
        let (first, last) = part.ids();
        let sql = match self.0 {
            Pool::Postgres(_) => format!("DROP TABLE IF EXISTS records_{}", part.0),
            Pool::Sqlite(_) => format!(
                "DELETE FROM records WHERE id BETWEEN x'{}' AND x'{}' AND part = {}",
                first.simple(),
                last.simple(),
                part.0
            ),
        };
        on_pool!(self, |pool| {
            let mut transaction = pool.begin().await?;
            query(AssertSqlSafe(sql)).execute(&mut *transaction).await?;
            let lock = query_scalar("UPDATE audit_parts SET is_present = false WHERE part = $1 RETURNING head");
            let head: String = lock.bind(part.0).fetch_one(&mut *transaction).await?;
            query("DELETE FROM audit_batches WHERE part = $1").bind(part.0).execute(&mut *transaction).await?;
            query("UPDATE audit_parts SET head = $2 WHERE part = $1")
                .bind(part.0)
                .bind(expire(&head))
                .execute(&mut *transaction)
                .await?;
            transaction.commit().await
        })
    }

    /// Shows `see` every record of `part`, as they all were at one moment.
    pub async fn scan(&self, part: Part, mut see: impl FnMut(Row)) -> Result<()> {
        let (first, last) = part.ids();
        let sql = match self.0 {
            // By its own name, so that the next day's partition need not wait for this.
            Pool::Postgres(_) => format!("SELECT * FROM records_{}", part.0),
            Pool::Sqlite(_) => format!(
                "SELECT * FROM records WHERE id BETWEEN x'{}' AND x'{}' AND part = {}",
                first.simple(),
                last.simple(),
                part.0
            ),
        };
        on_pool!(self, |pool| {
            let mut rows = query_as(AssertSqlSafe(sql)).persistent(false).fetch(pool);
            loop {
                match rows.try_next().await {
                    Ok(Some(row)) => see(row),
                    // The table is gone, and so holds no record.
                    Err(sqlx::Error::Database(error)) if error.code().as_deref() == Some("42P01") => return Ok(()),
                    ended => return ended.map(drop),
                }
            }
        })
    }

    /// Some links of `part` after `number`, in their order.
    pub async fn links(&self, part: Part, number: i64) -> Result<Vec<Link>> {
        let sql = "SELECT * FROM audit_batches WHERE part = $1 AND number > $2 ORDER BY number LIMIT 10000";
        on_pool!(self, |pool| query_as(sql).bind(part.0).bind(number).fetch_all(pool).await)
    }

    /// The states of the runs among `ids`, or with none, of all that have made a record since `since_us`.
    pub async fn runs(&self, ids: &[u64], since_us: i64) -> Result<Vec<(u64, String)>> {
        let rows: Vec<(i64, String)> = on_pool!(self, |pool| {
            let mut select = QueryBuilder::new("SELECT run, state FROM audit_runs WHERE last_us >= ");
            select.push_bind(since_us);
            if !ids.is_empty() {
                let mut list = select.push(" AND run IN (").separated(",");
                ids.iter().for_each(|id| _ = list.push_bind(id.cast_signed()));
                select.push(")");
            }
            select.build_query_as().fetch_all(pool).await?
        });
        Ok(rows.into_iter().map(|(run, state)| (run.cast_unsigned(), state)).collect())
    }
}
