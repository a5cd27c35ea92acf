//! What processes use, from `/proc`, and which cores they may use.

use std::{ffi::OsString, fs, process::Command};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::resource::{Resource, getrlimit, setrlimit},
    unistd::{SysconfVar, sysconf},
};

/// The last core is kept for the process that is measured.
pub(crate) struct Cores(Option<u32>);

impl Cores {
    /// Moves this process, and all that it will start, off that core.
    pub(crate) fn split() -> Result<Self> {
        let allowed = status(std::process::id(), "Cpus_allowed_list:").context("the harness needs Linux's /proc")?;
        let range = |range: &str| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
        };
        let mut cores: Vec<u32> = allowed.split(',').filter_map(range).flatten().collect();
        let measured = cores.pop().filter(|_| !cores.is_empty());
        if measured.is_some() {
            let rest: Vec<_> = cores.iter().map(u32::to_string).collect();
            let moved =
                Command::new("taskset").args(["-acp", &rest.join(","), &std::process::id().to_string()]).output();
            ensure!(moved.context("cannot run `taskset`")?.status.success(), "`taskset` failed");
        }
        Ok(Self(measured))
    }

    /// Moves `process` to the measured core. The children that it starts from now on follow it.
    pub(crate) fn give_measured(&self, process: u32) -> Result<()> {
        let moved = self
            .0
            .map(|core| Command::new("taskset").args(["-acp", &core.to_string(), &process.to_string()]).output())
            .transpose()?;
        ensure!(moved.is_none_or(|moved| moved.status.success()), "`taskset` failed");
        Ok(())
    }

    /// The words that start a program on the measured core.
    pub(crate) fn measured(&self) -> Vec<OsString> {
        self.0.iter().flat_map(|core| ["taskset".into(), "-c".into(), core.to_string().into()]).collect()
    }
}

/// User and system time in microseconds, with that of each one's children.
pub(crate) fn cpu_of_each(processes: &[(impl Sized, u32)]) -> Result<Vec<f64>> {
    let per_second = sysconf(SysconfVar::CLK_TCK)?.context("no clock tick")? as f64;
    let stats = fs::read_dir("/proc")?.flatten().filter_map(|entry| {
        let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
        let (id, fields) = (stat.split_once(' ')?.0.parse::<u32>().ok()?, stat.rsplit_once(") ")?.1.split(' '));
        let parent: u32 = fields.clone().nth(1)?.parse().ok()?;
        // Its own user and system time, then those of the children that it has waited for.
        Some((id, parent, fields.skip(11).take(4).filter_map(|ticks| ticks.parse::<f64>().ok()).sum::<f64>()))
    });
    let stats: Vec<_> = stats.collect();
    let ticks = |wanted| {
        stats.iter().filter(|&&(id, parent, _)| id == wanted || parent == wanted).map(|&(.., ticks)| ticks).sum::<f64>()
    };
    Ok(processes.iter().map(|&(_, id)| ticks(id) / per_second * 1e6).collect())
}

pub(crate) fn resident_megabytes(process: u32) -> Option<f64> {
    megabytes(process, "VmRSS:")
}

/// Without the pages of files, such as its own code.
pub(crate) fn own_megabytes(process: u32) -> Option<f64> {
    megabytes(process, "RssAnon:")
}

fn status(process: u32, field: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix(field)).map(|value| value.trim().into())
}

/// The most that it has held so far.
pub(crate) fn peak_megabytes(process: u32) -> Option<f64> {
    megabytes(process, "VmHWM:")
}

fn megabytes(process: u32, field: &str) -> Option<f64> {
    Some(status(process, field)?.strip_suffix(" kB")?.parse::<f64>().ok()? / 1024.0)
}

pub(crate) fn allow_many_sockets() -> Result<()> {
    let most = getrlimit(Resource::RLIMIT_NOFILE)?.1;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most, most)?)
}
