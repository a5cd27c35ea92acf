//! Plays recordings, each from a clean slate.

use anyhow::Result;
use api::Example;
use engine::{
    Call, Door,
    replay::{Answer, Reporter, Ruling, Script},
};
use identity::Caller;
use policy::Policy;
use std::{sync::Arc, time::Duration};

use super::Recording;

/// Between two calls of a recording, which has no times.
pub(super) const PACE: Duration = Duration::from_secs(1);

pub(crate) struct Player {
    policy: Arc<Policy>,
    script: Script,
    caller: Caller,
    /// The bytes of the results that ran, and of those that the audit would keep.
    pub(super) result_bytes: (usize, usize),
}

impl Player {
    pub(crate) fn new(policy: Arc<Policy>, caller: Caller) -> Result<Self> {
        Ok(Self { script: Script::new(Arc::clone(&policy))?, policy, caller, result_bytes: (0, 0) })
    }

    /// Goes on as if each request were approved. All of a recording's calls ran, so any other ruling is a difference.
    pub(crate) fn play(&mut self, recording: &Recording, reporter: &mut Reporter) -> Vec<Ruling> {
        let id = recording.id.as_str().map_or_else(|| recording.id.to_string(), String::from);
        let talk = Call { conversation: Some(&id), ..Call::new(&self.caller, "replay", Door::Grpc, "", "") };
        self.script.restart(chrono::Utc::now().timestamp_micros());
        recording.user.iter().for_each(|words| self.script.say(&talk, words));
        let mut rulings = Vec::new();
        for (index, step) in recording.steps.iter().enumerate() {
            self.script.wait(PACE);
            step.user_before.iter().for_each(|words| self.script.say(&talk, words));
            let (arguments, text, is_error) = (step.arguments(), step.text(), step.error.unwrap_or_default());
            let ruling = self.script.call(
                &Call { tool: &step.tool, arguments: &arguments, ..talk },
                Answer::Text { text: &text, is_error },
                true,
            );
            if ruling.verdict != engine::replay::Verdict::Refuse {
                self.result_bytes.0 += text.len();
                self.result_bytes.1 += text.len()
                    * usize::from(self.policy.audit.sampling(self.policy.tool(&step.tool)).keeps(is_error, 0));
            }
            reporter.add(&Ruling::allowed(""), &ruling, || Example {
                call: format!("step {}", index + 1),
                conversation: id.clone(),
                user: String::new(),
                tool: step.tool.clone(),
                arguments: content::Masker::default().excerpt(&arguments, 64 << 10).0.into_owned(),
            });
            rulings.push(ruling);
        }
        rulings
    }
}
