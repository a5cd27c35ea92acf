use std::{
    fmt::Display,
    pin::Pin,
    task::{Context, Poll},
};

use tower::{Layer, Service, ServiceExt};

use crate::{Call, Conversation, Error, Output};

#[derive(Clone)]
pub struct ToolRequest {
    pub conversation: Conversation,
    pub call: Call,
}

/// Guards a service that runs tools. That gets only permitted calls, with the permitted arguments.
#[derive(Clone, Copy, Default)]
pub struct GuardLayer;

#[derive(Clone)]
pub struct Guarded<S>(S);

impl<S> Layer<S> for GuardLayer {
    type Service = Guarded<S>;

    fn layer(&self, tools: S) -> Guarded<S> {
        Guarded(tools)
    }
}

impl<S> Service<ToolRequest> for Guarded<S>
where
    S: Service<ToolRequest, Response = String, Error: Display, Future: Send> + Clone + Send + 'static,
{
    type Response = Output;
    type Error = Error;
    type Future = Pin<Box<dyn Future<Output = Result<Output, Error>> + Send>>;

    /// A call that waits for a person must not hold the inner service's capacity, so that is asked for only once it may run.
    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, ToolRequest { conversation, call }: ToolRequest) -> Self::Future {
        let (tools, mut permitted) =
            (self.0.clone(), ToolRequest { conversation: conversation.clone(), call: call.clone() });
        let run = move |arguments| {
            permitted.call.arguments = arguments;
            tools.oneshot(permitted)
        };
        Box::pin(async move { conversation.run(call, run).await })
    }
}
