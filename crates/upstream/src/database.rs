//! Tools that are one SQL statement.

use std::{sync::Arc, time::Duration};

use content::json;
use engine::{Failure, Reach};
use futures_util::TryStreamExt;
use policy::Tool;
use quick_cache::sync::Cache;
use serde_json::Value;
use sqlx::{
    AssertSqlSafe, ConnectOptions, Either, Executor, PgConnection, PgPool, Row, SqlSafeStr, Statement, TypeInfo,
    postgres::{PgConnectOptions, PgPoolOptions},
};

use crate::Outbound;

const CONNECTIONS: u32 = 10;
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct Database {
    pool: PgPool,
    /// Under each statement as the policy has it: as it is run, and whether it returns rows.
    statements: Cache<String, (Arc<str>, bool)>,
    max_bytes: usize,
}

impl Database {
    pub(crate) fn new(url: &str, outbound: &Outbound) -> Result<Self, String> {
        let parsed = url.starts_with("postgres").then(|| url.parse::<PgConnectOptions>().ok()).flatten();
        let mut options =
            parsed.ok_or("it has no `postgres://` URL")?.application_name("pawlgate tools").disable_statement_logging();
        if !outbound.extra_roots.is_empty() && !url.contains("sslrootcert") {
            options = options.ssl_root_cert_from_pem(outbound.extra_roots.clone());
        }
        let pool = PgPoolOptions::new()
            .max_connections(CONNECTIONS)
            .acquire_timeout(ACQUIRE_TIMEOUT)
            .connect_lazy_with(options);
        Ok(Self { pool, statements: Cache::new(10_000), max_bytes: outbound.max_result_bytes })
    }

    /// Returns an MCP result, as JSON text.
    pub(crate) async fn call(
        &self,
        tool: &Tool,
        pieces: &[String],
        values: &[Value],
        max_rows: u32,
    ) -> Result<String, Failure> {
        let failure = |reach, error: sqlx::Error| Failure { reach, detail: error.to_string() };
        // A little sooner than the call's own deadline, so that a write is known to have been rolled back.
        let (access, timeout_ms) = (
            if tool.effect.writes() { "" } else { "READ ONLY" },
            (tool.timeout.as_millis() * 9 / 10).clamp(1, i32::MAX as u128),
        );
        let begin = AssertSqlSafe(format!("BEGIN {access}; SET LOCAL statement_timeout = {timeout_ms}"));
        let mut transaction = self.pool.begin_with(begin).await.map_err(|error| failure(Reach::NotSent, error))?;
        let error = match self.run(&mut transaction, pieces, values, max_rows).await {
            Ok(data) => match transaction.commit().await {
                Ok(()) => {
                    return Ok(format!(
                        r#"{{"content":[{{"type":"text","text":{}}}],"structuredContent":{data}}}"#,
                        json::quote(&data)
                    ));
                }
                Err(error @ sqlx::Error::Database(_)) => error,
                Err(error) => return Err(failure(Reach::Unknown, error)),
            },
            Err(error) => error,
        };
        let code = error.as_database_error().and_then(|error| error.code()).unwrap_or_default().into_owned();
        // The model hears what its values did wrong, and nothing of the statement.
        let text = match (code.get(..2), error.as_database_error()) {
            (Some("22" | "P0"), Some(error)) => error.message(),
            (Some("23"), _) => {
                "The values break a rule of the database, such as that one be unique; nothing was changed."
            }
            _ if code == "57014" => "It took too long, and was stopped; nothing was changed.",
            (None | Some("08" | "40" | "53" | "57"), _) => return Err(failure(Reach::NotSent, error)),
            _ => {
                // A table may have changed.
                self.statements.clear();
                return Err(failure(Reach::Rejected, error));
            }
        };
        Ok(format!(r#"{{"content":[{}],"isError":true}}"#, content::text_block(text)))
    }

    async fn run(
        &self,
        connection: &mut PgConnection,
        pieces: &[String],
        values: &[Value],
        max_rows: u32,
    ) -> sqlx::Result<String> {
        let key = format!("{max_rows} {}", pieces.join("\0"));
        let (sql, has_rows) = self.statements.get_or_insert_async(&key, prepare(connection, pieces, max_rows)).await?;
        let query = values.iter().fold(sqlx::query(AssertSqlSafe(Arc::clone(&sql))), |query, value| {
            query.bind((!value.is_null()).then(|| value.to_string()))
        });
        if !has_rows {
            return Ok(format!(r#"{{"rows_affected":{}}}"#, query.execute(connection).await?.rows_affected()));
        }
        let (mut found, mut rows, mut count, mut is_cut) = (query.fetch(connection), String::new(), 0, false);
        while let Some(row) = found.try_next().await? {
            let row = row.try_get::<&str, _>(0)?;
            is_cut |= count == max_rows || rows.len() + row.len() > self.max_bytes / 3;
            if !is_cut {
                rows.extend([if count > 0 { "," } else { "" }, row]);
                count += 1;
            }
        }
        let note = is_cut.then(|| {
            format!(r#","truncated":"These are the first {count} rows, and there are more. Narrow your query.""#)
        });
        Ok(format!(r#"{{"rows":[{rows}]{}}}"#, note.unwrap_or_default()))
    }
}

/// Each value is bound as JSON text, and cast to the type that Postgres expects in its place. It makes JSON of the rows too.
async fn prepare(connection: &mut PgConnection, pieces: &[String], max_rows: u32) -> sqlx::Result<(Arc<str>, bool)> {
    let join = |value: &dyn Fn(usize) -> String| {
        String::from_iter(
            pieces.iter().enumerate().map(|(n, piece)| if n == 0 { piece.clone() } else { value(n) + piece }),
        )
    };
    // Postgres cannot tell the type of a value that is only tested for null.
    let is_tested = |after: &String| {
        let words = String::from_iter(after.split_whitespace().take(3)).to_lowercase();
        words.starts_with("isnull") || words.starts_with("isnotnull")
    };
    let probe = |n| format!("${n}{}", if pieces.get(n).is_some_and(is_tested) { "::text" } else { "" });
    let statement = connection.prepare(AssertSqlSafe(join(&probe)).into_sql_str()).await?;
    let types = Vec::from_iter(
        statement.parameters().and_then(Either::left).unwrap_or_default().iter().map(|kind| kind.name().to_owned()),
    );
    let sql = join(&|n| match types.get(n - 1).map_or("TEXT", String::as_str) {
        kind @ ("JSON" | "JSONB") => format!("(${n}::text::{kind})"),
        "CHAR" => format!("((${n}::text::jsonb #>> '{{}}')::bpchar)"),
        "BIT" => format!("((${n}::text::jsonb #>> '{{}}')::varbit)"),
        kind if kind.ends_with("[]") => format!(
            "(CASE WHEN ${n}::text IS NOT NULL THEN ARRAY(SELECT jsonb_array_elements_text(${n}::text::jsonb))::{kind} END)"
        ),
        kind => format!("((${n}::text::jsonb #>> '{{}}')::{kind})"),
    });
    let has_rows = !statement.columns().is_empty();
    let limit = u64::from(max_rows) + 1;
    let sql = if has_rows {
        format!("WITH pawlgate_row AS (\n{sql}\n) SELECT to_json(pawlgate_row.*)::text FROM pawlgate_row LIMIT {limit}")
    } else {
        sql
    };
    Ok((sql.into(), has_rows))
}
