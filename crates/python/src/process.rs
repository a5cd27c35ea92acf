//! What belongs to one process. A fork copies memory but no threads, so the child must not touch the parent's runtime.
//!
//! Every lock here is taken only with the GIL, which a fork holds too.

use std::{
    mem::ManuallyDrop,
    sync::{Mutex, MutexGuard, PoisonError},
};

use pyo3::PyResult;
use tokio::runtime::{Builder, Handle, Runtime};

/// A value that a child process neither sees nor drops.
pub(crate) struct Own<T>(Mutex<Option<(u32, ManuallyDrop<T>)>>);

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<T> Own<T> {
    pub(crate) const fn empty() -> Self {
        Self(Mutex::new(None))
    }

    pub(crate) fn new(value: T) -> Self {
        Self(Mutex::new(Some((std::process::id(), ManuallyDrop::new(value)))))
    }

    pub(crate) fn take(&self) -> Option<T> {
        lock(&self.0)
            .take()
            .filter(|(process, _)| *process == std::process::id())
            .map(|(_, value)| ManuallyDrop::into_inner(value))
    }

    pub(crate) fn read<R>(&self, read: impl FnOnce(&T) -> R) -> Option<R> {
        lock(&self.0).as_ref().filter(|(process, _)| *process == std::process::id()).map(|(_, value)| read(value))
    }

    /// Makes it first, if this process has none.
    pub(crate) fn read_or_make<R>(&self, make: impl FnOnce() -> PyResult<T>, read: impl Fn(&T) -> R) -> PyResult<R> {
        self.read(&read).map_or_else(
            || {
                let value = make()?;
                let found = read(&value);
                *lock(&self.0) = Some((std::process::id(), ManuallyDrop::new(value)));
                Ok(found)
            },
            Ok,
        )
    }
}

impl<T> Drop for Own<T> {
    fn drop(&mut self) {
        self.take();
    }
}

/// Its one thread renews permits and reads answers, whatever Python is doing.
pub(crate) fn runtime() -> PyResult<Handle> {
    static RUNTIME: Own<Runtime> = Own::empty();
    let make = || Ok(Builder::new_multi_thread().worker_threads(1).thread_name("pawlgate").enable_all().build()?);
    RUNTIME.read_or_make(make, |runtime| runtime.handle().clone())
}
