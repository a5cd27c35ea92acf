use std::sync::Arc;

use api::{Command, CommandResult, command::Command as Kind, sync_request::Message};
use gateway::Gateway;

use super::{Outbox, shipper::Shipper};

/// Carries `command` out in the background, and answers unless the stream has ended by then.
pub(super) fn obey(command: Command, gateway: Arc<Gateway>, shipper: Arc<Shipper>, outbox: Outbox) {
    tokio::spawn(async move {
        tokio::select! {
            result = carry_out(command, &gateway, &shipper) => drop(outbox.send(Message::CommandResult(result)).await),
            () = outbox.closed() => {}
        }
    });
}

async fn carry_out(command: Command, gateway: &Arc<Gateway>, shipper: &Shipper) -> CommandResult {
    let mut result = CommandResult { id: command.id, ..CommandResult::default() };
    match (command.command, gateway.active.live()) {
        (Some(Kind::Flush(_)), _) => shipper.flushed().await,
        (Some(Kind::Resume(filter)), Some(live)) => match gateway.engine.resume(&live.revision, &filter).await {
            Ok(resumed) => result.resumed = resumed,
            Err(error) => result.error = error.to_string(),
        },
        (Some(Kind::Dispatch(filing)), Some(_)) => {
            let gateway = Arc::clone(gateway);
            tokio::spawn(async move { gateway.send_approved(filing).await });
        }
        (Some(Kind::Notify(mut notice)), Some(live)) => {
            result.error = live.upstreams.notify(&mut notice).await.err().unwrap_or_default();
            result.delivered = notice.delivered;
        }
        (Some(Kind::Budgets(query)), Some(live)) => match gateway.engine.budgets(&live.revision.policy, &query).await {
            Ok(budgets) => result.budgets = budgets,
            Err(error) => result.error = error,
        },
        (Some(Kind::Dispatch(_) | Kind::Notify(_) | Kind::Budgets(_)), None) => {
            result.error = "the node has no policy yet".into()
        }
        // It has stopped no conversation.
        (Some(Kind::Resume(_)), None) => {}
        (None, _) => result.error = "the node is too old for this command".into(),
    }
    result
}
