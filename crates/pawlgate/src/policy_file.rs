use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use policy::Policy;

#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Limit {
    /// The largest policy
    #[arg(long, default_value = "8MiB", value_name = "SIZE", value_parser = crate::cli::size, help_heading = "Limits")]
    pub(crate) max_policy_size: usize,
}

pub(crate) fn read(path: &Path, Limit { max_policy_size }: Limit) -> Result<String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(max_policy_size as u64 + 1).read_to_end(&mut bytes));
    ensure!(
        read.with_context(|| format!("cannot read {}", path.display()))? <= max_policy_size,
        "{} is larger than --max-policy-size ({max_policy_size} bytes)",
        path.display()
    );
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    let line = || 1 + text.lines().take_while(|line| !line.contains(char::REPLACEMENT_CHARACTER)).count();
    ensure!(!is_damaged, "{}:{}: this is not UTF-8; save the file as UTF-8", path.display(), line());
    Ok(text.into_owned())
}

pub(crate) fn compile(path: &Path, source: &str) -> Result<Policy> {
    Policy::compile(source, None).map_err(|faults| anyhow!(faults.render(&path.display().to_string(), source)))
}

pub(crate) fn load(path: &Path, limit: Limit) -> Result<Policy> {
    compile(path, &read(path, limit)?)
}
