//! Tests against real servers, processes and clients. Run them with `tests/run`.
#![expect(clippy::indexing_slicing, clippy::panic, clippy::unwrap_used, reason = "in a test, a panic is how to fail")]

mod audit;
mod clients;
mod cluster;
mod commands;
mod conversations;
mod grpc;
mod identity;
mod ledger_contract;
mod ledger_faults;
mod ledger_property;
mod limits;
mod mcp;
mod pins;
mod store_contract;
mod support;
