use identity::Caller;

/// One tool call, as every door presents it.
pub struct Call<'a> {
    pub caller: &'a Caller,
    /// Where the request came from.
    pub address: &'a str,
    pub door: Door,
    /// The conversation id that came with the request. One in the token goes before it.
    pub conversation: Option<&'a str>,
    pub tool: &'a str,
    /// JSON text, not yet checked.
    pub arguments: &'a str,
}

#[derive(Clone, Copy)]
pub enum Door {
    Mcp,
    Grpc,
}

impl Door {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Mcp => "mcp",
            Self::Grpc => "grpc",
        }
    }
}

impl<'a> Call<'a> {
    pub(crate) fn client(&self) -> &'a str {
        self.caller.client.as_deref().unwrap_or(self.address)
    }
}
