//! Fail-over, and when a request is worth another try.

use std::{sync::atomic::Ordering, time::Duration};

use tokio::time::{Instant, sleep};
use tower::retry::budget::Budget;

use crate::{Client, Error, link::Link};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

impl Client {
    /// Asks each enforcer in turn until one answers.
    pub(crate) async fn anywhere<'a, T, F>(&'a self, ask: impl Fn(&'a Link) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let (links, mut silent) = (&self.0.links, Vec::new());
        let in_turn = links.iter().enumerate().cycle().skip(self.0.current.load(Ordering::Relaxed)).take(links.len());
        for (index, link) in in_turn {
            let answer = ask(link).await;
            if let Err(Error::Unavailable(why)) = answer {
                silent.push(format!("{}: {why}", link.url));
            } else {
                self.0.current.store(index, Ordering::Relaxed);
                return answer;
            }
        }
        Err(Error::Unavailable(silent.join("; ")))
    }

    /// Tries again for as long as the settings, the refusal and the retry budget let it.
    pub(crate) async fn patiently<T, F>(&self, attempt: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let (shared, began, mut backoff) = (&*self.0, Instant::now(), FIRST_PAUSE);
        let mut troubled_since = None;
        shared.retries.deposit();
        loop {
            let tried = Instant::now();
            let error = match attempt().await {
                Ok(done) => return Ok(done),
                Err(error) => error,
            };
            let told = match &error {
                Error::Refused(refusal) if refusal.retryable => {
                    Duration::from_millis(refusal.retry_after_ms.unwrap_or(0))
                }
                Error::Unavailable(_) => Duration::ZERO,
                _ => return Err(error),
            };
            match &error {
                // The enforcer has held the call for part of that time.
                Error::Refused(refusal) if refusal.code == "approval_pending" => {
                    let left = shared.settings.approval_wait.checked_sub(began.elapsed()).ok_or(error)?;
                    troubled_since = None;
                    sleep(told.saturating_sub(tried.elapsed()).min(left)).await;
                    continue;
                }
                // It may be only this enforcer that has lost its ledger.
                Error::Refused(refusal) if refusal.code == "unavailable" => {
                    shared
                        .current
                        .store((shared.current.load(Ordering::Relaxed) + 1) % shared.links.len(), Ordering::Relaxed);
                }
                _ => {}
            }
            let pause = told + backoff.mul_f64(0.5 + fastrand::f64());
            if troubled_since.get_or_insert(tried).elapsed() + pause > shared.settings.patience
                || !shared.retries.withdraw()
            {
                return Err(error);
            }
            sleep(pause).await;
            backoff = LONGEST_PAUSE.min(2 * backoff);
        }
    }
}
