//! Reads records, a page at a time. No connection is held between pages.

use api::{Audited, ExportAuditRequest, Outcome};
use foldhash::HashMap;
use futures_util::{Stream, TryStreamExt, stream};
use prost::{Message, bytes::Bytes};
use sqlx::{QueryBuilder, Result};
use uuid::Uuid;

use super::{
    Part, Pool, Store, on_pool,
    row::{column, first_id, id_time_us, thread},
};

const PAGE_ROWS: usize = 2000;
const PAGE_BYTES: usize = 8 << 20;
/// An id holds a time from just before that of its record.
const SLACK_US: i64 = 1_000_000;

/// Until a new partition has statistics, Postgres would sort all the rest of it for every page.
pub(super) const BY_INDEX: &str = "SET LOCAL enable_sort = off; SET LOCAL jit = off";

struct Search {
    store: Store,
    filter: ExportAuditRequest,
    kinds: Vec<&'static str>,
    /// Neither is included.
    between: (Uuid, Uuid),
    left: u64,
    page_rows: usize,
}

impl Store {
    /// The events that match `filter`, and calls among them unless `without_calls`.
    pub fn search(
        &self,
        mut filter: ExportAuditRequest,
        without_calls: bool,
    ) -> impl Stream<Item = Result<Vec<Audited>>> + use<> {
        filter.until_us = if filter.until_us == 0 { i64::MAX } else { filter.until_us };
        let others = filter.verdict.is_empty();
        let kinds =
            [(!without_calls, "'call'"), (filter.entries && others, "'entry'"), (filter.changes && others, "'change'")];
        let search = Search {
            store: self.clone(),
            kinds: kinds.into_iter().filter_map(|(is_wanted, kind)| is_wanted.then_some(kind)).collect(),
            between: (
                first_id(filter.since_us.saturating_sub(SLACK_US)),
                first_id(filter.until_us.saturating_add(SLACK_US)),
            ),
            left: if filter.limit == 0 { u64::MAX } else { filter.limit },
            page_rows: 256,
            filter,
        };
        stream::try_unfold(search, async |mut search| Ok(search.next().await?.map(|page| (page, search))))
    }
}

impl Search {
    async fn next(&mut self) -> Result<Option<Vec<Audited>>> {
        let wanted = self.left.min(self.page_rows as u64);
        let (rows, is_cut) = if wanted == 0 { return Ok(None) } else { self.rows(wanted).await? };
        let Some(&(last, _)) = rows.last() else { return Ok(None) };
        *(if self.filter.newest_first { &mut self.between.1 } else { &mut self.between.0 }) = last;
        self.left = if is_cut || rows.len() as u64 == wanted { self.left - rows.len() as u64 } else { 0 };
        // What is asked for and not read is wasted, so pages grow only while they are read whole.
        self.page_rows = if is_cut { rows.len() } else { PAGE_ROWS.min(2 * self.page_rows) };
        // One that does not decode has been edited, which is for `verify` to report.
        let mut page: Vec<_> =
            rows.into_iter().filter_map(|(id, body)| Some((id, Audited::decode(Bytes::from(body)).ok()?))).collect();
        let is_open =
            |event: &Audited| event.outcome.is_none() && event.decision.as_ref().is_some_and(|it| it.was_let_through());
        let open: Vec<_> = page.iter().filter(|(_, event)| is_open(event)).map(|&(id, _)| id).collect();
        let mut outcomes = self.outcomes(&open).await?;
        page.iter_mut().filter(|(_, event)| is_open(event)).for_each(|(id, event)| event.outcome = outcomes.remove(id));
        Ok(Some(page.into_iter().map(|(_, event)| event).collect()))
    }

    /// Also returns whether they are fewer than `wanted` only because of their size.
    async fn rows(&self, wanted: u64) -> Result<(Vec<(Uuid, Vec<u8>)>, bool)> {
        let (filter, (after, before)) = (&self.filter, self.between);
        let equal = [
            ("tenant", &filter.tenant),
            ("user_id", &filter.user),
            ("agent", &filter.agent),
            ("conversation", &filter.conversation),
        ];
        let is_scan = filter.code.is_empty() && filter.trace.is_empty();
        on_pool!(self.store, |pool| {
            let mut transaction = pool.begin().await?;
            if is_scan && matches!(self.store.0, Pool::Postgres(_)) {
                sqlx::raw_sql(BY_INDEX).execute(&mut *transaction).await?;
            }
            let mut select = QueryBuilder::new(format!(
                "SELECT id, body FROM records WHERE {} AND kind IN ({})",
                days(after, before),
                self.kinds.join(",")
            ));
            select.push(" AND id > ").push_bind(after).push(" AND id < ").push_bind(before);
            select.push(" AND at_us >= ").push_bind(filter.since_us).push(" AND at_us < ").push_bind(filter.until_us);
            if !filter.policy.is_empty() {
                // Changes belong to no policy.
                let [own, shared] = [&filter.policy, ""].map(|policy| Part::of(policy, 0).0);
                select.push(format!(
                    " AND (part & {}) IN ({own}, {})",
                    Part::POLICY_MASK,
                    if filter.changes { shared } else { own }
                ));
            }
            for (name, value) in equal.into_iter().filter(|(_, value)| !value.is_empty()) {
                select.push(format!(" AND {name} = ")).push_bind(column(value));
            }
            if !filter.tool.is_empty() {
                let pattern =
                    column(&filter.tool).replace('\\', r"\\").replace('%', r"\%").replace('_', r"\_").replace('*', "%");
                match filter.tool.contains('*') {
                    true => select.push(" AND tool LIKE ").push_bind(pattern).push(r" ESCAPE '\'"),
                    false => select.push(" AND tool = ").push_bind(column(&filter.tool)),
                };
            }
            if !filter.code.is_empty() {
                // That of the call's refusal, or of its outcome.
                select.push(format!(
                    " AND id IN (SELECT id FROM records WHERE {} AND code <> '' AND code = ",
                    days(after, before)
                ));
                select
                    .push_bind(column(&filter.code))
                    .push(" AND id > ")
                    .push_bind(after)
                    .push(" AND id < ")
                    .push_bind(before)
                    .push(")");
            }
            if !filter.conversation.is_empty() || filter.without_conversation {
                select.push(" AND thread = ").push_bind(thread([
                    &filter.tenant,
                    &filter.user,
                    &filter.agent,
                    &filter.conversation,
                ]));
            } else if self.kinds == ["'change'"] {
                select.push(" AND thread = ").push_bind(thread([""; 4]));
            }
            if !filter.trace.is_empty() {
                let trace = filter.trace.parse::<Uuid>().unwrap_or_default();
                select
                    .push(" AND id IN (SELECT id FROM records WHERE trace = ")
                    .push_bind(trace)
                    .push(" UNION ALL SELECT ")
                    .push_bind(trace)
                    .push(")");
            }
            select.push(match filter.verdict.as_str() {
                "" => "",
                "allow" => " AND code = ''",
                _ => " AND code <> ''",
            });
            select.push(format!(" ORDER BY id {} LIMIT {wanted}", if filter.newest_first { "DESC" } else { "ASC" }));
            let (mut found, mut rows, mut bytes) =
                (select.build_query_as::<(Uuid, Vec<u8>)>().persistent(false).fetch(&mut *transaction), Vec::new(), 0);
            while bytes < PAGE_BYTES
                && let Some(row) = found.try_next().await?
            {
                bytes += row.1.len();
                rows.push(row);
            }
            Ok((rows, bytes >= PAGE_BYTES))
        })
    }

    /// Those that were stored apart from their calls. Of several for one call, the first counts.
    async fn outcomes(&self, ids: &[Uuid]) -> Result<HashMap<Uuid, Outcome>> {
        let (Some(&first), Some(&last)) = (ids.iter().min(), ids.iter().max()) else { return Ok(HashMap::default()) };
        let rows: Vec<(Uuid, Vec<u8>)> = on_pool!(self.store, |pool| {
            let mut select = QueryBuilder::new(format!(
                "SELECT id, body FROM records WHERE {} AND kind = 'outcome' AND id IN (",
                days(first, last)
            ));
            let mut list = select.separated(",");
            ids.iter().for_each(|id| _ = list.push_bind(id));
            select.push(") ORDER BY at_us DESC").build_query_as().persistent(false).fetch_all(pool).await?
        });
        Ok(rows
            .into_iter()
            .filter_map(|(id, body)| Some((id, Audited::decode(body.as_slice()).ok()?.outcome?)))
            .collect())
    }
}

/// The condition that keeps Postgres to the partitions which can hold such ids.
fn days(first: Uuid, last: Uuid) -> String {
    let [first, last] = [first, last].map(|id| Part::of("", id_time_us(id)).0);
    format!("part BETWEEN {} AND {}", first & !Part::POLICY_MASK, last | Part::POLICY_MASK)
}
