//! The `pawlgate` command: parses arguments, wires the parts together, and prints results.

mod cli;
mod connect;
mod data;
mod demo;
mod export;
mod init;
mod operator;
mod output;
mod policy_file;
mod replay;
mod scenarios;
mod server;
mod suggest;
mod tls;

use std::{io::IsTerminal, process::ExitCode};

use anyhow::Result;
use cli::{Cli, Command};
use output::Output;
use tokio::runtime::Builder;
use tracing_subscriber::EnvFilter;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|first| first == upstream::sandbox::SUBCOMMAND) {
        eprintln!("{}", upstream::sandbox::run(std::env::args_os().skip(2)));
        return ExitCode::FAILURE;
    }
    let cli = Cli::from_environment();
    let quiet = matches!(cli.command, Command::Demo(_)).then_some("error");
    let filter = EnvFilter::new(cli.log.as_deref().or(quiet).unwrap_or("info"));
    // Raft logs every failed heartbeat. Changes of leader and quorum are logged once, by the control plane.
    let names_raft = cli.log.as_ref().is_some_and(|filter| filter.contains("openraft"));
    let filter = "openraft=off".parse().into_iter().filter(|_| !names_raft).fold(filter, EnvFilter::add_directive);
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(std::io::stderr);
    let logs_json = cli.log_format == "json";
    if logs_json {
        logs.json().flatten_event(true).init()
    } else {
        logs.with_ansi(std::io::stderr().is_terminal()).init()
    }
    rustls::crypto::aws_lc_rs::default_provider().install_default().ok();

    // On one core, work stealing only costs.
    let has_one_core = std::thread::available_parallelism().is_ok_and(|cores| cores.get() == 1);
    let runtime =
        if has_one_core { Builder::new_current_thread() } else { Builder::new_multi_thread() }.enable_all().build();
    match runtime.map_err(anyhow::Error::from).and_then(|runtime| runtime.block_on(execute(cli))) {
        Ok(code) => code,
        Err(error) if output::is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) if logs_json && tracing::enabled!(tracing::Level::ERROR) => {
            tracing::error!("{}", output::describe(&error));
            ExitCode::FAILURE
        }
        Err(error) => {
            eprintln!("error: {}", output::describe(&error));
            ExitCode::FAILURE
        }
    }
}

async fn execute(cli: Cli) -> Result<ExitCode> {
    let output = Output { json: cli.json };
    match cli.command {
        Command::Completions { shell } => std::io::Write::write_all(&mut std::io::stdout(), &Cli::completions(shell))?,
        Command::AcknowledgeLoss(args) => operator::halts::acknowledge_loss(args, output).await?,
        Command::Demo(args) => demo::play(args, output).await?,
        Command::Init(args) => init::execute(args, output).await?,
        Command::Connect(args) => connect::execute(args).await?,
        Command::Run(args) => server::run(args, output).await?,
        Command::Control(args) => server::control(args, output).await?,
        Command::Enforcer(args) => server::enforcer(args, output).await?,
        Command::Token(args) => return operator::token::execute(args, output).await,
        Command::Policy(args) => return operator::policy::execute(args, output).await,
        Command::Halt(args) => return operator::halts::halt(args, output).await,
        Command::Console(connection) => operator::console::execute(connection, output).await?,
        Command::Halts(connection) => operator::halts::list(connection, output).await?,
        Command::Resume(args) => return operator::halts::resume(args, output).await,
        Command::Approvals(args) => operator::approvals::execute(args, output).await?,
        Command::Breakers(args) => return operator::breakers::execute(args, output).await,
        Command::Budgets(args) => operator::budgets::execute(args, output).await?,
        Command::Nodes(args) => return operator::nodes::execute(args, output).await,
        Command::Cluster(args) => operator::cluster::execute(args, output).await?,
        Command::Operators(args) => operator::access::operators(args, output).await?,
        Command::Keys(args) => return operator::access::keys(args, output).await,
        Command::Audit(args) => return operator::audit::execute(args, output).await,
        Command::Replay(args) => return replay::execute(args, output).await,
    }
    Ok(ExitCode::SUCCESS)
}
