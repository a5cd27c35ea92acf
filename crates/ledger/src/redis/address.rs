//! Where Redis is: at an address, or wherever its sentinels say.

use parking_lot::Mutex;
use redis::{
    Client, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisConnectionInfo, RedisResult, TlsCertificates,
    TlsMode,
    io::tcp::TcpSettings,
    sentinel::{SentinelClientBuilder, SentinelServerType},
};

use crate::Error;

pub(super) struct Address {
    /// Redis, or each of its sentinels, with Redis's credentials.
    servers: Vec<ConnectionInfo>,
    /// The primaries of a cluster, since the node in the URL may be the one that fails.
    learnt: Mutex<Vec<ConnectionInfo>>,
    /// The primary's name, and the sentinels' own password.
    watched: Option<(String, Option<String>)>,
    is_encrypted: bool,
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
        let is_encrypted = url.starts_with("rediss");
        let tls = (is_encrypted && !roots.is_empty()).then(|| TlsCertificates {
            client_tls: None,
            root_cert: Some([system_roots().as_bytes(), roots].concat()),
        });
        Ok(Self {
            servers: urls.into_iter().map(read).collect::<Result<_, _>>()?,
            learnt: Mutex::default(),
            watched,
            is_encrypted,
            tls,
        })
    }

    /// Each is `host:port`.
    pub(super) fn learn<'a>(&self, nodes: impl Iterator<Item = &'a str>) {
        let like_the_first = |node: &str| {
            let (first, (name, number)) = (self.servers.first()?, node.rsplit_once(':')?);
            let mut address = first.addr().clone();
            if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } = &mut address {
                (*host, *port) = (name.into(), number.parse().ok()?);
            }
            Some(first.clone().set_addr(address))
        };
        *self.learnt.lock() = nodes.filter_map(like_the_first).collect();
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
        // So that one silent server does not hold up every try.
        let mut servers = [self.servers.as_slice(), &self.learnt.lock()].concat();
        fastrand::shuffle(&mut servers);
        let first = servers.first().cloned().ok_or((redis::ErrorKind::InvalidClientConfig, "no server is named"))?;
        let Some((name, own_password)) = &self.watched else { return self.open(first) };
        let (addresses, login) = (servers.iter().map(|server| server.addr().clone()), first.redis_settings());
        let builder = SentinelClientBuilder::new(addresses, name, SentinelServerType::Master)?
            .set_client_to_redis_tcp_settings(tcp());
        let builder = login.username().into_iter().fold(builder, SentinelClientBuilder::set_client_to_redis_username);
        let builder = login.password().into_iter().fold(builder, SentinelClientBuilder::set_client_to_redis_password);
        let builder = own_password.iter().fold(builder, SentinelClientBuilder::set_client_to_sentinel_password);
        let builder = if self.is_encrypted { builder.set_client_to_redis_tls_mode(TlsMode::Secure) } else { builder };
        let trust = |builder: SentinelClientBuilder, tls: &TlsCertificates| {
            builder.set_client_to_redis_certificates(tls.clone()).set_client_to_sentinel_certificates(tls.clone())
        };
        self.tls.iter().fold(builder, trust).build()?.async_get_client().await
    }
}

fn tcp() -> TcpSettings {
    TcpSettings::default().set_nodelay(true)
}

/// In PEM, since the client trusts only the authorities that it is given, if it is given any.
fn system_roots() -> String {
    let roots = rustls_native_certs::load_native_certs().certs;
    pem::encode_many(&Vec::from_iter(roots.iter().map(|root| pem::Pem::new("CERTIFICATE", root.as_ref()))))
}
