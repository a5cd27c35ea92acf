//! Work on the runtime's thread, for which Python can block or be called back.

use std::{
    sync::{Arc, Condvar, Mutex},
    time::Duration,
};

use pyo3::{IntoPyObjectExt, exceptions::PyRuntimeError, prelude::*};
use tokio::task::AbortHandle;

use crate::process::{Own, lock, runtime};

/// How long Ctrl-C may go unnoticed.
const SIGNALS_EVERY: Duration = Duration::from_millis(100);

type Outcome = Box<dyn FnOnce(Python) -> PyResult<Py<PyAny>> + Send>;

#[derive(Default)]
struct Slot {
    outcome: Option<Outcome>,
    callback: Option<Py<PyAny>>,
}

struct Work {
    shared: Arc<(Mutex<Slot>, Condvar)>,
    task: AbortHandle,
}

impl Drop for Work {
    fn drop(&mut self) {
        self.task.abort();
    }
}

#[pyclass(frozen, generic, module = "pawlgate._native")]
pub(crate) struct Pending(Own<Work>);

impl Pending {
    pub(crate) fn spawn<T>(work: impl Future<Output = Result<T, client::Error>> + Send + 'static) -> PyResult<Self>
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let shared = Arc::<(Mutex<Slot>, Condvar)>::default();
        let filled = Arc::clone(&shared);
        let task = runtime()?.spawn(async move {
            let (done, mut slot) = (work.await, lock(&filled.0));
            slot.outcome = Some(Box::new(|py| done.map_err(crate::exception)?.into_py_any(py)));
            filled.1.notify_all();
            // The runtime's own thread must never wait for the GIL.
            slot.callback
                .take()
                .map(|callback| tokio::task::spawn_blocking(move || Python::try_attach(|py| drop(callback.call0(py)))));
        });
        Ok(Self(Own::new(Work { shared, task: task.abort_handle() })))
    }

    fn shared(&self) -> PyResult<Arc<(Mutex<Slot>, Condvar)>> {
        self.0
            .read(|work| Arc::clone(&work.shared))
            .ok_or_else(|| PyRuntimeError::new_err("this has ended, or belongs to another process"))
    }
}

#[pymethods]
impl Pending {
    /// Blocks, without the GIL.
    fn wait(&self, py: Python) -> PyResult<Py<PyAny>> {
        let (shared, _work) = (self.shared()?, self.0.take());
        let mut outcome = lock(&shared.0).outcome.take();
        loop {
            if let Some(outcome) = outcome {
                return outcome(py);
            }
            py.check_signals()?;
            outcome = py.detach(|| {
                shared
                    .1
                    .wait_timeout_while(lock(&shared.0), SIGNALS_EVERY, |slot| slot.outcome.is_none())
                    .ok()?
                    .0
                    .outcome
                    .take()
            });
        }
    }

    /// Has another thread call `callback` once `wait` will not block. Returns false, and does not, if that is so already.
    fn notify(&self, callback: Py<PyAny>) -> PyResult<bool> {
        let shared = self.shared()?;
        let mut slot = lock(&shared.0);
        slot.callback = slot.outcome.is_none().then_some(callback);
        Ok(slot.callback.is_some())
    }

    fn cancel(&self) {
        self.0.take();
    }
}
