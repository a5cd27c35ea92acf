//! The messages, clients and servers generated from `proto/pawlgate/v1`.

mod audited;
mod bearer;
mod clock;
mod fields;

#[expect(clippy::all, clippy::allow_attributes_without_reason, reason = "generated code")]
mod generated {
    tonic::include_proto!("pawlgate.v1");
    tonic::include_proto!("pawlgate.v1.serde");
}
mod openapi;
mod scope;
mod words;

pub use bearer::{Bearer, bearer_token};
pub use clock::{now_ms, now_us};
pub use fields::{Standing, form};
pub use generated::*;
pub use openapi::{json_path, openapi};

/// The encoded file descriptors, for gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The largest message between the control plane and its enforcers or operators.
/// It leaves room for a policy and the pins of its upstreams.
pub const MAX_CONTROL_MESSAGE: usize = 128 << 20;

/// The address that a request came from, among its extensions.
#[derive(Clone)]
pub struct Source(pub std::sync::Arc<str>);

/// The id of a call or of an entry, which messages hold as bytes.
pub fn id(bytes: &[u8]) -> uuid::Uuid {
    uuid::Uuid::from_slice(bytes).unwrap_or_default()
}

/// The HTTP status that stands for a gRPC one.
pub fn http_status(code: tonic::Code) -> http::StatusCode {
    use http::StatusCode;
    use tonic::Code;
    match code {
        Code::InvalidArgument | Code::FailedPrecondition => StatusCode::BAD_REQUEST,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::Aborted => StatusCode::CONFLICT,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}
