//! Notices wait in the store until the policy's webhooks have them. Enforcers do the sending, since
//! only they hold secrets.

use std::time::Duration;

use api::{Decision, Notice, command::Command};
use futures_util::future::join_all;
use identity::Root;
use prost::Message;
use tokio::time::timeout;

use crate::{Control, now_us};

const SECOND_US: i64 = 1_000_000;
/// Three enforcers may each take their time over a notice.
const SENDING: Duration = Duration::from_secs(21);
const GIVE_UP_US: i64 = 24 * 3600 * SECOND_US;

pub(crate) fn pack(root: &Root, notice: &Notice) -> String {
    root.cipher().encrypt(&notice.id, notice.encode_to_vec()).unwrap_or_default()
}

pub(crate) fn unpack(root: &Root, id: &str, body: &str) -> Option<Notice> {
    Notice::decode(root.cipher().decrypt(id, body)?.as_slice()).ok()
}

/// Alerts of one `kind` within a minute share an id, so only the first is sent.
pub(crate) fn alert(policy: &str, kind: &str, text: String, at_us: i64) -> Notice {
    let id =
        format!("{:.32}", blake3::hash(format!("{policy} {} {kind}", at_us / (60 * SECOND_US)).as_bytes()).to_hex());
    Notice { id, policy: policy.into(), kind: "alert".into(), at_us, text, ..Notice::default() }
}

pub(crate) fn alerts_of(policy: &str, decision: &Decision, alerts: &[String]) -> impl Iterator<Item = Notice> {
    alerts.iter().map(move |what| {
        let Decision { tenant, user, conversation, tool, at_us, .. } = decision;
        let text = format!("{what} (tenant `{tenant}`, user `{user}`, conversation `{conversation}`, tool `{tool}`)");
        alert(policy, &format!("{tenant} {what}"), text, *at_us)
    })
}

impl Control {
    /// Keeps an alert for the console, and has it sent.
    pub(crate) async fn raise(&self, alert: &Notice) -> sqlx::Result<()> {
        let body = pack(&self.root, alert);
        self.store.add_alert(&alert.id, alert.at_us, &body).await?;
        self.store.add_notice(&alert.id, &alert.policy, &body).await.map(|()| self.outbox.notify_one())
    }

    /// Never returns.
    pub(crate) async fn deliver_forever(&self) {
        loop {
            timeout(Duration::from_secs(1), self.outbox.notified()).await.ok();
            join_all(self.fleet.policies().iter().map(async |policy| {
                let until_us = now_us() + SENDING.as_micros() as i64 + 5 * SECOND_US;
                let due = self.store.lease_notices(policy, now_us(), until_us).await.unwrap_or_default();
                if !join_all(due.into_iter().map(|leased| self.deliver(leased))).await.is_empty() {
                    self.outbox.notify_one();
                }
            }))
            .await;
        }
    }

    async fn deliver(&self, (id, attempts, body): (String, i64, String)) -> sqlx::Result<()> {
        let Some(mut notice) = unpack(&self.root, &id, &body).filter(|notice| now_us() < notice.at_us + GIVE_UP_US)
        else {
            return self.store.delete_notice(&id).await;
        };
        let base = self.settings.public_url.as_ref().unwrap_or(&self.group.own.url).trim_end_matches('/');
        notice.link =
            notice.approval.as_ref().map_or_else(|| format!("{base}/"), |it| format!("{base}/approvals/{}", it.id));
        match self.fleet.command_each_policy(&notice.policy, &Command::Notify(notice.clone()), SENDING).await.pop() {
            Some(result) if result.error.is_empty() => {
                self.store.postpone_notice(&id, now_us() + 3600 * SECOND_US, "").await
            }
            failed => {
                let failed = failed.unwrap_or_default();
                tracing::warn!(
                    policy = notice.policy.as_str(),
                    attempts,
                    "a notice will be sent again: {}",
                    failed.error
                );
                notice.delivered = if failed.delivered.is_empty() { notice.delivered } else { failed.delivered };
                let pause_us = (SECOND_US << attempts.clamp(1, 9)) / 2;
                let due_us = now_us() + fastrand::i64(pause_us / 2..=pause_us);
                self.store.postpone_notice(&id, due_us, &pack(&self.root, &notice)).await
            }
        }
    }
}
