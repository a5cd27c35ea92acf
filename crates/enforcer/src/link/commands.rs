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
        (Some(Kind::AcknowledgeLoss(_)), _) => match gateway.engine.ledger().acknowledge_loss().await {
            Ok(had_loss) => result.had_loss = had_loss,
            Err(error) => result.error = error.to_string(),
        },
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
        (Some(Kind::Check(call)), Some(live)) => match imagine(gateway, &live, call).await {
            Ok(check) => result.check = Some(check),
            Err(error) => result.error = error,
        },
        (Some(Kind::Dispatch(_) | Kind::Notify(_) | Kind::Budgets(_) | Kind::Check(_)), None) => {
            result.error = "the node has no policy yet".into()
        }
        // It has stopped no conversation.
        (Some(Kind::Resume(_)), None) => {}
        (None, _) => result.error = "the node is too old for this command".into(),
    }
    result
}

async fn imagine(
    gateway: &Gateway,
    live: &Arc<gateway::Live>,
    call: api::ImaginedCall,
) -> Result<api::CheckResponse, String> {
    let api::ImaginedCall { tool, arguments, tenant, user, agent, conversation, roles, scopes, claims } = call;
    let [arguments, claims] = [&arguments, &claims].map(|json| if json.trim().is_empty() { "{}" } else { json });
    let claims = serde_json::from_str::<serde_json::Map<_, _>>(claims)
        .map_err(|error| format!("the claims are not a JSON object: {error}"))?;
    let caller =
        identity::Caller { agent, roles, scopes, claims: claims.into(), ..identity::Caller::anonymous(&user, &tenant) };
    let caller = live.revision.policy.identity.admit(caller.into())?;
    let call = engine::Call {
        conversation: Some(&conversation),
        ..engine::Call::new(&caller, "", engine::Door::Grpc, &tool, arguments)
    };
    Ok(crate::grpc::check(gateway, live, &call).await)
}
