//! The keys that make risky calls safe.

use std::{borrow::Cow, fmt};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor, value::MapAccessDeserializer},
};

use super::{Amount, Names};
use crate::located::{At, Maybe};

/// `true`, `false` or `{when, by, dispatch}`.
pub(crate) struct Approval(pub(crate) Option<FullApproval>);

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct FullApproval {
    /// A CEL condition. Default: every call waits.
    pub(crate) when: Maybe<String>,
    /// A group of operators, or `self`. Default: any approver or admin.
    pub(crate) by: Maybe<String>,
    pub(crate) dispatch: Maybe<Dispatch>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Dispatch {
    /// The call only files the request, and an enforcer sends it once it is approved.
    OnApproval,
}

impl<'de> Deserialize<'de> for Approval {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = Option<FullApproval>;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("`true`, or `{when, by, dispatch}`")
            }

            fn visit_bool<E>(self, is_needed: bool) -> Result<Self::Value, E> {
                Ok(is_needed.then(FullApproval::default))
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
                FullApproval::deserialize(MapAccessDeserializer::new(map)).map(Some)
            }
        }
        deserializer.deserialize_any(Either).map(Self)
    }
}

impl JsonSchema for Approval {
    fn schema_name() -> Cow<'static, str> {
        "Approval".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [{"type": "boolean"}, generator.subschema_for::<FullApproval>()]})
    }
}

/// How calls wait for people.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Approvals {
    /// A request that nobody decides for this long is denied. Default: `15m`.
    pub(crate) expire: Maybe<String>,
    /// How long a call waits before it is told `approval_pending`. Default: `3s`.
    pub(crate) hold: Maybe<String>,
    /// Default: 10.
    pub(crate) max_pending_per_conversation: Maybe<u32>,
    /// Default: 50.
    pub(crate) max_pending_per_user: Maybe<u32>,
    /// Where requests and alerts are sent.
    pub(crate) notify: Vec<Webhook>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Webhook {
    pub(crate) format: Format,
    /// `${secret:name}` is filled in on the enforcer.
    pub(crate) url: At<String>,
    /// The signing secret of a Feishu or DingTalk bot, as `${secret:name}`.
    #[serde(default)]
    pub(crate) secret: Maybe<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Slack,
    Feishu,
    Dingtalk,
    Json,
}

/// Sends a write at most once for each key.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Idempotency {
    /// The arguments that make the key. Default: the key that the caller sends, if any.
    pub(crate) key: Maybe<Names>,
    /// Default: `24h`.
    pub(crate) keep: Maybe<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Queue {
    /// The most calls that wait. Default: 1000.
    pub(crate) size: Maybe<u32>,
    /// The longest wait. Default: `5s`.
    pub(crate) wait: Maybe<String>,
    /// A number from 0 to 1000, or CEL that gives one. Higher goes first. Default: 0.
    pub(crate) priority: Maybe<Amount>,
}
