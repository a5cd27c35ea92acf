use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

/// What an entry under `routes` has beyond a tool's settings.
pub struct Route {
    pub agent: String,
    pub max_body: usize,
    pub pass_headers: Vec<http::HeaderName>,
    /// Empty means all.
    pub(crate) allow_from: Vec<IpNet>,
    pub(crate) proxies: Vec<IpNet>,
}

impl Route {
    /// Where a request came from, if it may. `forwarded` are the entries of `X-Forwarded-For`, of which each counts only
    /// if a named proxy added it.
    pub fn source<'a>(&self, peer: &str, mut forwarded: impl DoubleEndedIterator<Item = &'a str>) -> Option<IpAddr> {
        let parse = |text: &str| {
            text.parse()
                .or_else(|_| text.parse().map(|it: SocketAddr| it.ip()))
                .ok()
                .map(|it: IpAddr| it.to_canonical())
        };
        let is_in = |networks: &[IpNet], address: IpAddr| networks.iter().any(|network| network.contains(&address));
        let mut source = parse(peer)?;
        while let Some(hop) = forwarded.next_back().filter(|_| is_in(&self.proxies, source)) {
            source = parse(hop.trim())?;
        }
        (self.allow_from.is_empty() || is_in(&self.allow_from, source)).then_some(source)
    }
}
