//! The operators' API. The table below is all of it: each method, the role that it needs, and whether
//! an operator who is limited to some tenants may use it. gRPC and JSON are both made from that table.

mod access;
mod approvals;
mod budgets;
mod json;
mod members;
mod policies;
mod records;
mod stops;

use std::sync::Arc;

use api::{admin_service_server::AdminService, *};
use axum::Router;
use futures_util::stream::BoxStream;
use identity::unix_seconds;
pub(crate) use json::error as json_error;
use tonic::{Request, Response, Status};

use crate::{
    Control,
    operators::{Actor, Need},
};

const LONGEST_TTL_SECONDS: u64 = 3660 * 86_400;

#[derive(Clone)]
pub(crate) struct Service(pub(crate) Arc<Control>);

/// One request of one operator.
struct Session {
    control: Arc<Control>,
    actor: Actor,
}

type Streamed<T> = BoxStream<'static, Result<T, Status>>;
type Pages = Streamed<ExportAuditResponse>;

#[derive(PartialEq)]
enum Tenants {
    /// The method keeps a limited operator to their own.
    Own,
    All,
}

impl Service {
    fn admit<T>(&self, request: Request<T>, need: Need, tenants: Tenants) -> Result<(Session, T), Status> {
        let (_, mut extensions, message) = request.into_parts();
        let actor: Actor = extensions.remove().ok_or_else(|| Status::unauthenticated("this needs an admin token"))?;
        actor.require(need)?;
        if tenants == Tenants::All {
            actor.require_all_tenants()?;
        }
        Ok((Session { control: Arc::clone(&self.0), actor }, message))
    }
}

macro_rules! methods {
    ($($name:ident($request:ty) -> $response:ty: $need:ident, $tenants:ident;)*) => {
        #[tonic::async_trait]
        impl AdminService for Service {
            type ExportAuditStream = Pages;
            type WatchApprovalsStream = Streamed<WatchApprovalsResponse>;

            $(async fn $name(&self, request: Request<$request>) -> Result<Response<$response>, Status> {
                let (session, request) = self.admit(request, Need::$need, Tenants::$tenants)?;
                // In a task of its own, so that a change is carried through and recorded even if its caller hangs up.
                let done = tokio::spawn(async move { session.$name(request).await }).await;
                done.map_err(|error| Status::internal(error.to_string()))?.map(Response::new)
            })*
        }

        pub(crate) fn json_routes(control: &Arc<Control>) -> Router {
            let routes = Router::new()
                $(.route(&json_path(stringify!($name)), json::handler(|service, request| async move { service.$name(request).await })))*;
            routes.layer(axum::extract::DefaultBodyLimit::max(MAX_CONTROL_MESSAGE)).with_state(Service(Arc::clone(control)))
        }
    };
}

methods! {
    apply_policy(ApplyPolicyRequest) -> ApplyPolicyResponse: Operate, All;
    rollback_policy(RollbackPolicyRequest) -> RollbackPolicyResponse: Operate, All;
    promote_policy(PromotePolicyRequest) -> PromotePolicyResponse: Operate, All;
    get_rollout(GetRolloutRequest) -> GetRolloutResponse: Read, All;
    list_policies(ListPoliciesRequest) -> ListPoliciesResponse: Read, All;
    check_call(CheckCallRequest) -> CheckCallResponse: Read, All;
    list_versions(ListVersionsRequest) -> ListVersionsResponse: Read, All;
    get_version(GetVersionRequest) -> GetVersionResponse: Read, All;
    // To see the changes, any role will do.
    accept_tools(AcceptToolsRequest) -> AcceptToolsResponse: Read, All;

    add_halt(AddHaltRequest) -> AddHaltResponse: Operate, Own;
    list_halts(ListHaltsRequest) -> ListHaltsResponse: Read, Own;
    resume(ResumeRequest) -> ResumeResponse: Operate, Own;
    list_breakers(ListBreakersRequest) -> ListBreakersResponse: Read, Own;
    acknowledge_loss(AcknowledgeLossRequest) -> AcknowledgeLossResponse: Operate, All;
    set_breaker(SetBreakerRequest) -> SetBreakerResponse: Operate, All;

    list_budgets(ListBudgetsRequest) -> ListBudgetsResponse: Read, Own;
    grant_budget(GrantBudgetRequest) -> GrantBudgetResponse: Operate, Own;
    list_approvals(ListApprovalsRequest) -> ListApprovalsResponse: Read, Own;
    get_approval(GetApprovalRequest) -> GetApprovalResponse: Read, Own;
    // Who may decide depends on the request: with `by: self`, any role will do.
    decide_approval(DecideApprovalRequest) -> DecideApprovalResponse: Read, Own;
    watch_approvals(WatchApprovalsRequest) -> Streamed<WatchApprovalsResponse>: Read, Own;

    mint_token(MintTokenRequest) -> MintTokenResponse: Administer, Own;
    revoke_token(RevokeTokenRequest) -> RevokeTokenResponse: Operate, Own;
    rotate_keys(RotateKeysRequest) -> RotateKeysResponse: Administer, All;
    add_operator(AddOperatorRequest) -> AddOperatorResponse: Administer, All;
    list_operators(ListOperatorsRequest) -> ListOperatorsResponse: Administer, All;
    revoke_operator(RevokeOperatorRequest) -> RevokeOperatorResponse: Administer, All;
    who_am_i(WhoAmIRequest) -> WhoAmIResponse: Read, Own;
    create_login(CreateLoginRequest) -> CreateLoginResponse: Read, Own;
    open_session(OpenSessionRequest) -> OpenSessionResponse: Read, Own;
    close_session(CloseSessionRequest) -> CloseSessionResponse: Read, Own;

    create_join_token(CreateJoinTokenRequest) -> CreateJoinTokenResponse: Administer, All;
    list_nodes(ListNodesRequest) -> ListNodesResponse: Read, All;
    revoke_node(RevokeNodeRequest) -> RevokeNodeResponse: Administer, All;
    get_cluster(GetClusterRequest) -> GetClusterResponse: Read, All;
    add_member(AddMemberRequest) -> AddMemberResponse: Administer, All;
    remove_member(RemoveMemberRequest) -> RemoveMemberResponse: Administer, All;

    export_audit(ExportAuditRequest) -> Pages: Read, Own;
    verify_audit(VerifyAuditRequest) -> VerifyAuditResponse: Read, All;
    get_activity(GetActivityRequest) -> GetActivityResponse: Read, Own;
    list_alerts(ListAlertsRequest) -> ListAlertsResponse: Read, All;
    list_changes(ListChangesRequest) -> ListChangesResponse: Read, Own;
}

impl Session {
    /// Records a change that concerns no tenant in particular.
    fn note(&self, action: &str, detail: String) {
        self.control.audit.note(self.actor.name(), action, detail, "");
    }
}

/// When something that lasts `ttl_seconds` ends, in seconds since the Unix epoch. 0 stays 0.
fn expiry(ttl_seconds: u64) -> Result<u64, Status> {
    match ttl_seconds {
        0 => Ok(0),
        1..=LONGEST_TTL_SECONDS => Ok(unix_seconds() + ttl_seconds),
        _ => Err(Status::invalid_argument("nothing can be made to last longer than ten years")),
    }
}

fn micros(seconds: u64) -> i64 {
    seconds.cast_signed().saturating_mul(1_000_000)
}

/// What enters the Raft log goes to every enforcer, so it is kept small.
fn require_short<'a>(texts: impl IntoIterator<Item = &'a String>) -> Result<(), Status> {
    match texts.into_iter().find(|text| text.len() > 1024) {
        Some(long) => Err(Status::invalid_argument(format!("`{long:.40}…` is longer than 1,024 bytes"))),
        None => Ok(()),
    }
}
