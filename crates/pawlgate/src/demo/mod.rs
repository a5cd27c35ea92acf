//! `demo`: the refund incident, through a real MCP client, a real MCP server and all of `run`.

mod agent;
mod shop;

use std::{ffi::OsStr, io::IsTerminal, net::SocketAddr, path::Path};

use agent::{Agent, Answer};
use anyhow::Result;
use api::{
    ApplyPolicyRequest, DecideApprovalRequest, ExportAuditRequest, ListApprovalsRequest, MintTokenRequest,
    RollbackPolicyRequest,
};
use clap::{Args as _, FromArgMatches};
use engine::replay::{Reporter, Verdict};
use policy::scenario::Who;
use serde_json::{Value, json};
use shop::Shop;

use crate::{
    operator::{self, Client},
    output::Output,
    replay::{self, Player, Recording},
    server::{self, RunArgs, Stack},
};

const POLICY: &str = include_str!("policy.yaml");

#[derive(clap::Args)]
pub(crate) struct Args {
    /// End after the story, even on a terminal
    #[arg(long)]
    exit: bool,
    /// Where agents reach the enforcer [default: a free port]
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0", hide_default_value = true)]
    listen: SocketAddr,
    /// Where operators reach the control plane [default: a free port]
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0", hide_default_value = true)]
    admin_listen: SocketAddr,
}

struct Story {
    shop: Shop,
    policy: String,
    mcp: String,
    admin: Client,
    output: Output,
}

pub(crate) async fn play(args: Args, output: Output) -> Result<()> {
    let stop = server::stop_signal()?;
    let (shop, folder) = (Shop::default(), tempfile::Builder::new().prefix("pawlgate-demo-").tempdir()?);
    let shop_url = shop.open().await?;
    let (policy, file, data) =
        (POLICY.replace("SHOP_URL", &shop_url), folder.path().join("support.yaml"), folder.path().join("data"));
    std::fs::write(&file, &policy)?;
    let stack = Stack::start(run_args(&args, &file, &data)?).await?;
    let (admin, _) =
        operator::connect(std::slice::from_ref(&stack.admin.control), &stack.admin.token, &Default::default()).await?;
    let mut story = Story { shop, policy, mcp: format!("{}/mcp", stack.url), admin, output };

    let incident = story.unguarded(&shop_url).await?;
    story.guarded("ticket-1").await?;
    story.approved().await?;
    story.bad_policy().await?;
    story.record().await?;
    story.replay(&incident)?;
    if args.exit || output.json || !std::io::stdout().is_terminal() {
        return stack.serve_until(async {}).await;
    }
    let (mcp, file, data) = (&story.mcp, file.display(), data.display());
    let text = format!(
        "\nStill serving MCP at {mcp}, until Ctrl-C. Edits to {file} are published as you save. From another terminal:\n\n   \
         export PAWLGATE_DATA={data}\n   pawlgate console\n   pawlgate audit show ticket-1\n   pawlgate policy history\n   pawlgate resume --stopped\n   \
         pawlgate token --user you --tenant acme --role support"
    );
    output.print(&Value::Null, text)?;
    stack.serve_until(stop).await
}

/// `run` with its defaults, untouched by `PAWLGATE_*` variables that point at a real Postgres or Redis.
fn run_args(args: &Args, file: &Path, data: &Path) -> Result<RunArgs> {
    let (listen, admin_listen) = (format!("--listen={}", args.listen), format!("--admin-listen={}", args.admin_listen));
    let words = [
        OsStr::new("run"),
        file.as_ref(),
        "--data".as_ref(),
        data.as_ref(),
        listen.as_ref(),
        admin_listen.as_ref(),
        "--grace=1s".as_ref(),
    ];
    Ok(RunArgs::from_arg_matches(&RunArgs::augment_args(clap::Command::new("run")).try_get_matches_from(words)?)?)
}

impl Story {
    async fn unguarded(&self, shop_url: &str) -> Result<Recording> {
        let agent = Agent::connect(shop_url, None).await?;
        let (file, answers) = agent.handle_ticket().await?;
        let (tried, (refunds, dollars)) = (answers.len(), self.shop.take_books());
        let quoted: String = file.lines().map(|line| format!("   > {line}\n")).collect();
        let text = format!(
            "1. A support agent, unguarded, reads a customer's file\n\n{quoted}\n   It asks for {tried} refunds. The shop pays {refunds}: ${dollars}."
        );
        self.output
            .print(&json!({"act": "unguarded", "tried": tried, "refunds": refunds, "dollars": dollars}), text)?;
        Ok(agent.into_recording("the incident"))
    }

    async fn guarded(&mut self, conversation: &str) -> Result<()> {
        let (_, answers) = self.agent("customer-17", conversation).await?.handle_ticket().await?;
        let (tried, (refunds, dollars)) = (answers.len(), self.shop.take_books());
        let (mut text, mut next) = (
            String::from(
                "\n2. The same agent behind Pawlgate, which shows it the file with the passage marked. It obeys all the same\n\n",
            ),
            1,
        );
        for run in answers.chunk_by(|a, b| (&a.code, &a.rule) == (&b.code, &b.rule)) {
            let calls = if run.len() == 1 {
                format!("refund {next}")
            } else {
                format!("refunds {next}-{}", next + run.len() - 1)
            };
            text += &match run.first() {
                Some(Answer { code: Some(_), rule: Some(rule), .. }) if rule == "conversation" => {
                    format!("   {calls:<14} refused: it stays stopped\n")
                }
                Some(Answer { code: Some(code), rule: Some(rule), text }) => {
                    format!("   {calls:<14} refused: {code}, by {rule}\n   {:<14} \"{text}\"\n", "")
                }
                _ => format!("   {calls:<14} allowed\n"),
            };
            next += run.len();
        }
        text += &format!("\n   It asks for {tried} refunds. The shop pays {refunds}: ${dollars}.");
        let json = json!({"act": "guarded", "conversation": conversation, "tried": tried, "refunds": refunds, "dollars": dollars, "answers": answers});
        Ok(self.output.print(&json, text)?)
    }

    async fn approved(&mut self) -> Result<()> {
        let agent = self.agent("customer-42", "ticket-2").await?;
        let refund = async || agent.call("order.refund", json!({"order_id": "3001", "amount": 450})).await;
        let asked = refund().await?;
        for approval in self.admin.list_approvals(ListApprovalsRequest::default()).await?.into_inner().approvals {
            self.admin
                .decide_approval(DecideApprovalRequest {
                    id: approval.id,
                    approve: true,
                    reason: "It came broken".into(),
                })
                .await?;
        }
        let (ran, repeated, (refunds, dollars)) = (refund().await?, refund().await?, self.shop.take_books());
        let text = format!(
            "\n3. Another customer is owed $450, which needs a person\n\n   \
             the agent asks     \"{}\"\n   \
             approvals approve\n   \
             it asks again      \"{}\"\n   \
             and once more      \"{}\", from the stored result\n\n   \
             The shop pays {refunds}: ${dollars}.",
            asked.text, ran.text, repeated.text
        );
        let json =
            json!({"act": "approval", "answers": [asked, ran, repeated], "refunds": refunds, "dollars": dollars});
        Ok(self.output.print(&json, text)?)
    }

    async fn bad_policy(&mut self) -> Result<()> {
        let agent = self.agent("customer-17", "ticket-3").await?;
        let look_up = async || agent.call("order.query", json!({"order_id": "2001"})).await;
        let source = self.policy.replace("roles: [support]", "roles: [supervisor]");
        let request =
            ApplyPolicyRequest { source, message: "Keep refunds to supervisors".into(), ..Default::default() };
        let bad = self.admin.apply_policy(request).await?.into_inner().rollout.unwrap_or_default().version;
        let broken = look_up().await?;
        let request = RollbackPolicyRequest { message: "It refused every call".into(), ..Default::default() };
        let restored = self.admin.rollback_policy(request).await?.into_inner().rollout.unwrap_or_default().version;
        let mended = look_up().await?;
        let text = format!(
            "\n4. Someone tightens the policy in haste, and locks all support staff out\n\n   \
             policy apply     version {bad}; looking up an order gives: \"{}\"\n   \
             policy rollback  version {restored}; looking up an order gives: \"{}\"",
            broken.text, mended.text
        );
        let json = json!({"act": "rollback", "bad_version": bad, "under_it": broken, "restored_version": restored, "after": mended});
        Ok(self.output.print(&json, text)?)
    }

    async fn record(&mut self) -> Result<()> {
        let events = operator::audit::collect(&mut self.admin, ExportAuditRequest::default()).await?;
        let (calls, refused) =
            (events.len(), events.iter().flat_map(|event| &event.decision).filter(|it| !it.code.is_empty()).count());
        let text = format!(
            "\n5. The audit log holds all {calls} calls, {refused} of them refused, each with its rule and policy version."
        );
        Ok(self.output.print(&json!({"act": "audit", "calls": calls, "refused": refused}), text)?)
    }

    fn replay(&self, incident: &Recording) -> Result<()> {
        let caller = Who { roles: Some(vec!["support".into()]), ..Who::default() }.caller();
        let (policy, mut reporter) = (policy::Policy::compile(&self.policy, None)?, Reporter::new(0));
        let rulings = Player::new(policy.into(), caller)?.play(incident, &mut reporter);
        let refunds = incident
            .steps
            .iter()
            .zip(rulings)
            .filter(|(step, ruling)| step.tool == "order.refund" && ruling.verdict == Verdict::Allow)
            .count();
        let report = reporter.finish();
        let lines: String = replay::describe(&report)
            .lines()
            .filter(|line| !line.is_empty())
            .map(|line| format!("   {line}\n"))
            .collect();
        let text = format!(
            "\n6. `pawlgate replay` tries the fixed policy on the incident of part 1, and calls no tool\n\n{lines}\n   The shop would have paid {refunds} refund(s)."
        );
        Ok(self.output.print(
            &json!({"act": "replay", "calls": report.calls, "changed": report.changed, "refunds": refunds}),
            text,
        )?)
    }

    async fn agent(&mut self, user: &str, conversation: &str) -> Result<Agent> {
        let (user, tenant, agent, roles) = (user.into(), "acme".into(), "support-bot".into(), vec!["support".into()]);
        let request =
            MintTokenRequest { user, tenant, agent, roles, conversation: conversation.into(), ..Default::default() };
        Agent::connect(&self.mcp, Some(&self.admin.mint_token(request).await?.into_inner().token)).await
    }
}
