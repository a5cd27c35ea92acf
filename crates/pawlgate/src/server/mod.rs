//! The commands that keep running.

mod control;
mod enforcer;
mod oidc;
mod port;
mod run;
mod telemetry;
mod watch;

use std::{future::Future, sync::OnceLock};

use anyhow::Result;
pub(crate) use control::{Args as ControlArgs, execute as control};
pub(crate) use enforcer::launcher;
pub(crate) use enforcer::{Args as EnforcerArgs, execute as enforcer};
pub(crate) use run::{Args as RunArgs, Stack, execute as run};
use telemetry::Exporters;
use tokio::signal::unix::{SignalKind, signal};

use crate::tls::{self, Roots};

#[derive(clap::Args)]
pub(crate) struct Shared {
    #[command(flatten)]
    tls: tls::Args,
    /// The most records that may wait on disk; past it, calls are refused
    #[arg(long, default_value = "1GiB", value_name = "SIZE", value_parser = crate::cli::size, help_heading = "Limits")]
    max_spool_size: usize,
    #[command(flatten)]
    telemetry: telemetry::Args,
    #[arg(skip)]
    exporters: OnceLock<Exporters>,
}

impl Shared {
    fn exporters(&self) -> Result<Exporters> {
        if self.exporters.get().is_none() {
            self.exporters.set(Exporters::start(&self.telemetry, &self.roots()?)?).ok();
        }
        Ok(self.exporters.get().cloned().unwrap_or_default())
    }

    fn roots(&self) -> Result<Roots> {
        Roots::read(self.tls.tls_ca.as_deref())
    }
}

/// Ends at SIGINT or SIGTERM. They are caught from the moment that this is called.
pub(crate) fn stop_signal() -> Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
