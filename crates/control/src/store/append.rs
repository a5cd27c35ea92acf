//! Adds records with all that accounts for them, in one transaction.

use std::collections::BTreeMap;

use sqlx::{PgConnection, QueryBuilder, Result, SqliteConnection, query, query_scalar};

use super::{Link, Part, Row, Store, on_pool};

#[derive(Default)]
pub struct Addition {
    pub rows: Vec<Row>,
    /// In the order of their ids, so that no two transactions wait for each other.
    pub runs: Vec<RunUpdate>,
    /// Under the policy, the canary and the deciding version.
    pub tallies: BTreeMap<(String, u64, u64), TallyUpdate>,
    /// Calls, refusals and tokens, under the tenant, and the length and the beginning of a step.
    pub activity: BTreeMap<(String, i64, i64), [i64; 3]>,
}

pub struct RunUpdate {
    pub run: u64,
    pub last_us: i64,
    /// The state as it was read. Empty if there was none.
    pub was: String,
    pub state: String,
}

#[derive(Default)]
pub struct TallyUpdate {
    pub calls: i64,
    pub refused: i64,
}

impl Store {
    /// `extend` is given the head of each of `parts`, which is locked by then, and returns its next link and head.
    /// Returns false, and adds nothing, if a run has changed since it was read.
    pub async fn append(
        &self,
        addition: &Addition,
        parts: &[Part],
        mut extend: impl FnMut(Part, &str) -> (Link, String),
    ) -> Result<bool> {
        on_pool!(self, |pool| {
            let mut transaction = pool.begin().await?;
            for RunUpdate { run, last_us, was, state } in &addition.runs {
                let sql = "INSERT INTO audit_runs VALUES ($1, $2, $3)
                           ON CONFLICT (run) DO UPDATE SET last_us = $2, state = $3 WHERE audit_runs.state = $4";
                let update = query(sql).bind(run.cast_signed()).bind(last_us).bind(state).bind(was);
                if update.execute(&mut *transaction).await?.rows_affected() == 0 {
                    return Ok(false);
                }
            }
            if !addition.rows.is_empty() {
                transaction.insert(&addition.rows).await?;
            }
            // Last, so that control nodes wait for each other only a moment.
            for &part in parts {
                let lock =
                    query_scalar("UPDATE audit_parts SET head = head WHERE part = $1 AND is_present RETURNING head");
                let head: String = lock.bind(part.0).fetch_one(&mut *transaction).await?;
                let (Link { number, batch, records, from_us, to_us, digest, signature }, head) = extend(part, &head);
                // A row that is in the way was not put there by Pawlgate, and must not stop the records.
                let sql = "INSERT INTO audit_batches VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT DO NOTHING";
                let insert = [part.0, number, batch, records, from_us, to_us]
                    .into_iter()
                    .fold(query(sql), |insert, value| insert.bind(value));
                insert.bind(digest).bind(signature).execute(&mut *transaction).await?;
                query("UPDATE audit_parts SET head = $2 WHERE part = $1")
                    .bind(part.0)
                    .bind(head)
                    .execute(&mut *transaction)
                    .await?;
            }
            for ((policy, canary, version), TallyUpdate { calls, refused }) in &addition.tallies {
                let sql = "INSERT INTO canary_tallies VALUES ($1, $2, $3, $4, $5) ON CONFLICT (policy, canary, version)
                           DO UPDATE SET calls = canary_tallies.calls + $4, refused = canary_tallies.refused + $5";
                let update = query(sql).bind(policy).bind(canary.cast_signed()).bind(version.cast_signed());
                update.bind(calls).bind(refused).execute(&mut *transaction).await?;
            }
            for steps in Vec::from_iter(&addition.activity).chunks(1000) {
                let mut add = QueryBuilder::new("INSERT INTO activity ");
                add.push_values(steps, |mut values, ((tenant, step_us, from_us), counts)| {
                    values.push_bind(tenant).push_bind(step_us).push_bind(from_us);
                    counts.iter().for_each(|count| _ = values.push_bind(count));
                });
                add.push(
                    " ON CONFLICT (tenant, step_us, from_us) DO UPDATE SET calls = activity.calls + excluded.calls,
        refused = activity.refused + excluded.refused, tokens = activity.tokens + excluded.tokens",
                );
                add.build().persistent(false).execute(&mut *transaction).await?;
            }
            transaction.commit().await.map(|()| true)
        })
    }
}

trait Bulk {
    async fn insert(&mut self, rows: &[Row]) -> Result<()>;
}

impl Bulk for PgConnection {
    async fn insert(&mut self, rows: &[Row]) -> Result<()> {
        const COLUMNS: i16 = 14;
        let mut data = Vec::with_capacity(rows.iter().map(|row| row.body.len() + 256).sum());
        data.extend(b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0");
        for row in rows {
            data.extend(COLUMNS.to_be_bytes());
            row.fields(|field| {
                data.extend(field.map_or(-1, |bytes| bytes.len() as i32).to_be_bytes());
                data.extend_from_slice(field.unwrap_or_default());
            });
        }
        data.extend((-1i16).to_be_bytes());
        let mut copy = self.copy_in_raw("COPY records FROM STDIN (FORMAT binary)").await?;
        copy.send(data).await?;
        copy.finish().await.map(drop)
    }
}

impl Bulk for SqliteConnection {
    async fn insert(&mut self, rows: &[Row]) -> Result<()> {
        // Each statement is a trip to SQLite's thread, so it carries many rows.
        for rows in rows.chunks(1000) {
            let mut insert = QueryBuilder::new("INSERT INTO records ");
            insert.push_values(rows, |mut values, row| {
                values.push_bind(row.part).push_bind(row.batch).push_bind(row.at_us).push_bind(row.thread);
                values.push_bind(row.id).push_bind(row.trace);
                row.texts().into_iter().for_each(|text| _ = values.push_bind(text));
                values.push_bind(&row.body);
            });
            insert.build().persistent(false).execute(&mut *self).await?;
        }
        Ok(())
    }
}
