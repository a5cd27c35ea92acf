//! Where Redis is: at an address, or wherever its sentinels say.

use parking_lot::Mutex;
use redis::{
    Client, ConnectionAddr, ConnectionInfo, ErrorKind::InvalidClientConfig, IntoConnectionInfo, RedisConnectionInfo,
    RedisError, RedisResult, TlsCertificates, aio::MultiplexedConnection, io::tcp::TcpSettings,
};

use crate::Error;

/// A host and a port.
pub(super) type Node = (String, u16);

pub(super) struct Address {
    /// Redis, or each of its sentinels, with Redis's credentials.
    servers: Vec<ConnectionInfo>,
    /// The primaries of a cluster, since the node in the URL may be the one that fails.
    learnt: Mutex<Vec<ConnectionInfo>>,
    /// The primary's name, and the sentinels' own password.
    watched: Option<(String, Option<String>)>,
    /// The primary that a sentinel named for the last connection.
    pub(super) named: Mutex<Option<Node>>,
    pub(super) tls: Option<TlsCertificates>,
}

impl Address {
    pub(super) fn new(url: &str, roots: &[u8]) -> Result<Self, Error> {
        let bad = |why: String| Error::Unsuitable(format!("not a Redis URL: {why}"));
        let (urls, watched) = match url.split_once("+sentinel://") {
            None => (vec![url.to_owned()], None),
            Some((scheme, rest)) => {
                let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
                let (login, rest) = rest.split_at(rest.rfind('@').map_or(0, |at| at + 1));
                let named = rest.split_once('/').filter(|(_, name)| !name.is_empty() && !name.contains('/'));
                let (hosts, name) =
                    named.ok_or_else(|| bad("write redis+sentinel://HOST:PORT,HOST:PORT/NAME".into()))?;
                let mut password = None;
                for (key, value) in url::form_urlencoded::parse(query.as_bytes()) {
                    password = Some(
                        (key == "sentinel_password")
                            .then(|| value.into())
                            .ok_or_else(|| bad(format!("there is no option `{key}`")))?,
                    );
                }
                (
                    hosts.split(',').map(|host| format!("{scheme}://{login}{host}")).collect(),
                    Some((name.into(), password)),
                )
            }
        };
        let read = |url: String| {
            url.into_connection_info().map(|info| info.set_tcp_settings(tcp())).map_err(|error| bad(error.to_string()))
        };
        let tls = (url.starts_with("rediss") && !roots.is_empty()).then(|| TlsCertificates {
            client_tls: None,
            root_cert: Some([system_roots().as_bytes(), roots].concat()),
        });
        Ok(Self {
            servers: urls.into_iter().map(read).collect::<Result<_, _>>()?,
            learnt: Mutex::default(),
            watched,
            named: Mutex::default(),
            tls,
        })
    }

    /// Each is `host:port`.
    pub(super) fn learn<'a>(&self, nodes: impl Iterator<Item = &'a str>) {
        let read = |node: &str| node.rsplit_once(':').and_then(|(host, port)| Some((host.into(), port.parse().ok()?)));
        *self.learnt.lock() = nodes.filter_map(read).filter_map(|node| self.like_the_first(node)).collect();
    }

    fn like_the_first(&self, node: Node) -> Option<ConnectionInfo> {
        let first = self.servers.first()?;
        let mut address = first.addr().clone();
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } = &mut address {
            (*host, *port) = node;
        }
        Some(first.clone().set_addr(address))
    }

    /// Each sentinel, if there are any, and the name of the primary that they watch.
    pub(super) fn sentinels(&self) -> impl Iterator<Item = (Client, &str)> {
        self.servers.iter().filter_map(|server| {
            let (name, password) = self.watched.as_ref()?;
            let login = password.iter().fold(RedisConnectionInfo::default(), RedisConnectionInfo::set_password);
            Some((self.open(server.clone().set_redis_settings(login)).ok()?, name.as_str()))
        })
    }

    fn open(&self, server: ConnectionInfo) -> RedisResult<Client> {
        if let Some(tls) = self.tls.clone() { Client::build_with_tls(server, tls) } else { Client::open(server) }
    }

    /// Of the present primary, or of any node of a cluster.
    pub(super) async fn client(&self) -> RedisResult<Client> {
        let server = if self.watched.is_some() {
            let primary = self.ask_sentinels().await?;
            *self.named.lock() = Some(primary.clone());
            self.like_the_first(primary)
        } else {
            // So that one silent server does not hold up every try.
            fastrand::choice([self.servers.as_slice(), &self.learnt.lock()].concat())
        };
        self.open(server.ok_or_else(no_server)?)
    }

    async fn ask_sentinels(&self) -> RedisResult<Node> {
        let mut sentinels = Vec::from_iter(self.sentinels());
        fastrand::shuffle(&mut sentinels);
        let mut primary = Err(no_server());
        for (sentinel, name) in sentinels {
            primary = async { ask(&mut sentinel.get_multiplexed_async_connection().await?, name).await }.await;
            if primary.is_ok() {
                break;
            }
        }
        primary
    }
}

/// The crate's own sentinel client asks `SENTINEL MASTERS`, which names the old primary until every replica follows the new one.
pub(super) async fn ask(sentinel: &mut MultiplexedConnection, name: &str) -> RedisResult<Node> {
    let primary: Option<Node> =
        redis::cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(name).query_async(sentinel).await?;
    primary.ok_or_else(|| (InvalidClientConfig, "the sentinel watches no primary of this name", name.to_owned()).into())
}

fn no_server() -> RedisError {
    (InvalidClientConfig, "no server is named").into()
}

fn tcp() -> TcpSettings {
    TcpSettings::default().set_nodelay(true)
}

/// In PEM, since the client trusts only the authorities that it is given, if it is given any.
fn system_roots() -> String {
    let roots = rustls_native_certs::load_native_certs().certs;
    pem::encode_many(&Vec::from_iter(roots.iter().map(|root| pem::Pem::new("CERTIFICATE", root.as_ref()))))
}
