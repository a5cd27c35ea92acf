//! A request's work ends when its client goes away, unless the engine has said that it must not.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, ready},
};

use engine::Attendant;

/// Tells a [`Persistent`] to go on by itself if it is dropped.
#[derive(Clone, Default)]
pub struct Persistence(Arc<Flags>);

#[derive(Default)]
struct Flags {
    goes_on: AtomicBool,
    is_dropped: AtomicBool,
}

impl Persistence {
    pub(crate) fn has_lost_its_client(&self) -> bool {
        self.0.is_dropped.load(Ordering::Relaxed)
    }
}

impl Attendant for Persistence {
    fn see_through(&self) {
        self.0.goes_on.store(true, Ordering::Relaxed);
    }
}

pub struct Persistent<T: Send + 'static> {
    work: Option<Pin<Box<dyn Future<Output = T> + Send>>>,
    persistence: Persistence,
}

impl<T: Send> Persistent<T> {
    pub fn new<F: Future<Output = T> + Send + 'static>(work: impl FnOnce(Persistence) -> F) -> Self {
        let persistence = Persistence::default();
        Self { work: Some(Box::pin(work(persistence.clone()))), persistence }
    }
}

impl<T: Send> Future for Persistent<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<T> {
        let output = ready!(self.work.as_mut().map_or(Poll::Pending, |work| work.as_mut().poll(context)));
        self.work = None;
        Poll::Ready(output)
    }
}

impl<T: Send> Drop for Persistent<T> {
    fn drop(&mut self) {
        if let Some(work) = self.work.take().filter(|_| self.persistence.0.goes_on.load(Ordering::Relaxed))
            && !std::thread::panicking()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            self.persistence.0.is_dropped.store(true, Ordering::Relaxed);
            runtime.spawn(work);
        }
    }
}
