use std::time::{Duration, SystemTime, UNIX_EPOCH};

use chrono::{DateTime, NaiveDate, NaiveTime};
use clap::{Arg, ArgAction, CommandFactory, FromArgMatches, Parser, Subcommand, builder::BoolishValueParser};

use crate::{demo, operator, replay, server};

/// The exit code of a command that worked, with a result that needs a look: a change is not in force on every live
/// enforcer, or a replay has found a difference.
pub(crate) const INCOMPLETE: u8 = 3;

/// Decides, before it happens, whether an AI agent's tool call may happen.
#[derive(Parser)]
#[command(name = "pawlgate", version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// Print JSON
    #[arg(long, global = true, help_heading = "Output")]
    pub(crate) json: bool,
    /// What to log on standard error, such as `warn` or `debug` [default: info]
    #[arg(long, global = true, value_name = "FILTER", help_heading = "Output")]
    pub(crate) log: Option<String>,
    /// Log lines of text, or one JSON object a line
    #[arg(long, global = true, default_value = "text", value_parser = ["text", "json"], value_name = "FORMAT", help_heading = "Output")]
    pub(crate) log_format: String,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Play the refund incident against a bundled shop
    Demo(demo::Args),
    /// Write a first policy, from MCP servers or a client's `mcp.json`
    Init(crate::init::Args),
    /// Let a client that speaks only stdio use an enforcer
    Connect(crate::connect::Args),
    /// Run a control plane and an enforcer in one process, following a policy file
    Run(server::RunArgs),
    /// Run a control node
    Control(server::ControlArgs),
    /// Run an enforcer
    Enforcer(server::EnforcerArgs),
    /// Print a token for an agent, or revoke one
    Token(operator::token::Args),
    /// Check, test, publish, compare and roll back policies
    Policy(operator::policy::Args),
    /// List, show, approve and deny the calls that wait for a person
    Approvals(operator::approvals::Args),
    /// Print a link that logs in to the console, once and within five minutes
    Console(operator::Connection),
    /// Stop calls on every enforcer, at once
    Halt(operator::halts::HaltArgs),
    /// List the halts in force
    Halts(operator::Connection),
    /// Lift a halt, or revive conversations that a policy stopped
    Resume(operator::halts::ResumeArgs),
    /// Let calls run without approval again, after Redis has lost writes
    AcknowledgeLoss(operator::halts::LossArgs),
    /// List, open and reset the breakers of tools
    Breakers(operator::breakers::Args),
    /// Show what is left of token budgets, and top one up
    Budgets(operator::budgets::Args),
    /// Let enforcers join, list them, and revoke them
    Nodes(operator::nodes::Args),
    /// List, add and remove control nodes
    Cluster(operator::cluster::Args),
    /// Make, list and revoke admin tokens
    Operators(operator::access::OperatorsArgs),
    /// Rotate the signing keys
    Keys(operator::access::KeysArgs),
    /// Read the record of calls and of changes
    Audit(operator::audit::Args),
    /// Say what a policy would have made of recorded calls
    Replay(replay::Args),
    /// Print the script with which a shell completes commands
    Completions { shell: clap_complete::Shell },
}

impl Cli {
    pub(crate) fn completions(shell: clap_complete::Shell) -> Vec<u8> {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Self::command(), "pawlgate", &mut script);
        script
    }

    pub(crate) fn from_environment() -> Self {
        Self::from_arg_matches(&with_variables(Self::command()).get_matches()).unwrap_or_else(|error| error.exit())
    }
}

/// Gives every flag its `PAWLGATE_*` variable.
fn with_variables(command: clap::Command) -> clap::Command {
    let with_variable =
        |arg: Arg| match arg.get_long().map(|flag| format!("PAWLGATE_{}", flag.to_uppercase().replace('-', "_"))) {
            Some(variable) if matches!(arg.get_action(), ArgAction::SetTrue) => {
                arg.env(variable).value_parser(BoolishValueParser::new())
            }
            Some(variable) => arg.env(variable).hide_env_values(true),
            None => arg,
        };
    command.mut_args(with_variable).mut_subcommands(with_variables)
}

/// A duration above zero.
pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    duration_or_zero(text).and_then(|it| if it.is_zero() { Err("write a duration above zero".into()) } else { Ok(it) })
}

/// `M` would be months, and is nearly always meant as minutes.
pub(crate) fn duration_or_zero(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text).ok().filter(|_| !text.contains('M'));
    duration.ok_or_else(|| "write a duration such as `30s`, `1h30m` or `7d`".into())
}

/// A duration in whole seconds, rounded up, as the API takes it. None is 0.
pub(crate) fn seconds(duration: Option<Duration>) -> u64 {
    duration.map_or(0, |duration| duration.as_secs_f64().ceil() as u64)
}

/// A time, a date in UTC, or a duration that counts back from now. Gives microseconds since the Unix epoch.
pub(crate) fn time(text: &str) -> Result<i64, String> {
    let ago = || {
        Some(SystemTime::now().duration_since(UNIX_EPOCH).ok()?.saturating_sub(duration(text).ok()?).as_micros() as i64)
    };
    let date = || Some(text.parse::<NaiveDate>().ok()?.and_time(NaiveTime::MIN).and_utc().timestamp_micros());
    let exact = DateTime::parse_from_rfc3339(text).ok().map(|time| time.timestamp_micros());
    exact
        .or_else(date)
        .or_else(ago)
        .ok_or_else(|| "write how long ago (`2h`), a date (`2027-01-31`) or a time (`2027-01-31T09:00:00Z`)".into())
}

/// A size such as `4MiB`, in bytes.
pub(crate) fn size(text: &str) -> Result<usize, String> {
    let bytes = text.parse::<bytesize::ByteSize>().ok().and_then(|size| usize::try_from(size.0).ok());
    bytes.filter(|&bytes| bytes > 0).ok_or_else(|| "write a size such as `512KiB` or `4MiB`".into())
}
