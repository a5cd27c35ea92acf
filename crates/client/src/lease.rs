//! A permit that is kept alive, and is reported however its holder ends.

use std::{
    pin::Pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use api::{RenewRequest, decide_request::Request, decide_response::Response};
use tokio::{
    runtime::Handle,
    task::{AbortHandle, JoinHandle},
};

use crate::{Client, Error, link::lock};

/// What to tell an enforcer of a permit that was dropped.
pub(crate) type Abandon = fn(Client, String) -> Pin<Box<dyn Future<Output = ()> + Send>>;

pub(crate) struct Lease {
    client: Client,
    permit: Arc<Mutex<String>>,
    renewing: AbortHandle,
    /// It may be dropped on any thread.
    runtime: Handle,
    /// Until it is reported.
    abandon: Option<Abandon>,
}

impl Lease {
    pub(crate) fn new(client: Client, permit: String, renew_every_ms: u64, abandon: Abandon) -> Self {
        let permit = Arc::new(Mutex::new(permit));
        let renewing =
            tokio::spawn(renew(client.clone(), Arc::clone(&permit), Duration::from_millis(renew_every_ms.max(10))));
        Self { client, permit, renewing: renewing.abort_handle(), runtime: Handle::current(), abandon: Some(abandon) }
    }

    /// The report goes on even if nobody waits for it.
    pub(crate) fn report<T, F>(
        mut self,
        report: impl FnOnce(Client, String) -> F,
    ) -> impl Future<Output = Result<T, Error>>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        self.abandon = None;
        let reported = self.spawn(report);
        async {
            reported.await.unwrap_or_else(|error| Err(Error::Unreported(error.to_string()))).map_err(
                |error| match error {
                    Error::Unavailable(why) | Error::Unauthenticated(why) | Error::Invalid(why) => {
                        Error::Unreported(why)
                    }
                    other => other,
                },
            )
        }
    }

    fn spawn<F: Future<Output: Send> + Send + 'static>(
        &self,
        report: impl FnOnce(Client, String) -> F,
    ) -> JoinHandle<F::Output> {
        let (report, on_its_way) =
            (report(self.client.clone(), lock(&self.permit).clone()), self.client.0.reports.subscribe());
        self.runtime.spawn(async move { (report.await, drop(on_its_way)).0 })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.renewing.abort();
        self.abandon.take().map(|abandon| self.spawn(abandon));
    }
}

async fn renew(client: Client, permit: Arc<Mutex<String>>, every: Duration) {
    let mut pause = every;
    loop {
        tokio::time::sleep(pause).await;
        let request = Request::Renew(RenewRequest { permit: lock(&permit).clone() });
        match client.anywhere(|link| link.decide(request.clone(), "")).await {
            Ok(Response::Renew(renewed)) => (*lock(&permit), pause) = (renewed.permit, every),
            Err(Error::Unavailable(_)) => pause = every / 4,
            _ => return,
        }
    }
}
