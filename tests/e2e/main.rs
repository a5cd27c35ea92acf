//! Tests against real servers, processes and clients. Run them with `tests/run`.
#![expect(clippy::indexing_slicing, clippy::panic, clippy::unwrap_used, reason = "in a test, a panic is how to fail")]

mod approvals;
mod audit;
mod breakers;
mod chain;
mod clients;
mod cluster;
mod commands;
mod content;
mod conversations;
mod grpc;
mod halts;
mod idempotency;
mod identity;
mod ledger_contract;
mod ledger_faults;
mod ledger_property;
mod limits;
mod mcp;
mod notices;
mod operators;
mod pins;
mod provenance;
mod raft;
mod registry;
mod replay;
mod retries;
mod rollouts;
mod scenarios;
mod slots;
mod store_contract;
mod suggest;
mod support;
mod telemetry;
mod tls;
