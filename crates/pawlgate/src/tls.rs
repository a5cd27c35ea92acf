//! TLS on a node's ports, and towards control nodes.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use arc_swap::ArcSwap;
use rustls::{
    ServerConfig,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio_rustls::TlsAcceptor;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};

const RELOAD_EVERY: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[group(id = "tls")]
pub(crate) struct Args {
    /// Serve TLS with this certificate chain, in PEM. It is read again when it changes
    #[arg(long, value_name = "FILE", requires = "tls_key", help_heading = "TLS")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert", help_heading = "TLS")]
    pub(crate) tls_key: Option<PathBuf>,
    /// Also trust these authorities, in PEM: for control nodes, upstreams, issuers, Redis and Postgres
    #[arg(long, value_name = "FILE", help_heading = "TLS")]
    pub(crate) tls_ca: Option<PathBuf>,
    /// Serve plain HTTP beyond loopback, because a mesh or a proxy in front provides TLS
    #[arg(long, help_heading = "TLS")]
    pub(crate) mesh: bool,
}

impl Args {
    /// `None` without a certificate.
    pub(crate) fn acceptor(&self) -> Result<Option<TlsAcceptor>> {
        let Some(files) = self.tls_cert.clone().zip(self.tls_key.clone()) else { return Ok(None) };
        let pem = read_pair(&files)?;
        let current = Arc::new(Current(ArcSwap::from_pointee(parse_pair(&pem)?)));
        tokio::spawn(reload(Arc::clone(&current), files, pem));
        let builder =
            ServerConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions()?;
        let mut config = builder.with_no_client_auth().with_cert_resolver(current);
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Some(Arc::new(config).into()))
    }
}

#[derive(Debug)]
struct Current(ArcSwap<CertifiedKey>);

impl ResolvesServerCert for Current {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        Some(self.0.load_full())
    }
}

/// A pair that does not fit together, as between the two writes of a renewal, leaves the old one in use.
async fn reload(current: Arc<Current>, files: (PathBuf, PathBuf), mut seen: [Vec<u8>; 2]) {
    loop {
        tokio::time::sleep(RELOAD_EVERY).await;
        let Some(pem) = read_pair(&files).ok().filter(|pem| *pem != seen) else { continue };
        match parse_pair(&pem) {
            Ok(key) => {
                current.0.store(Arc::new(key));
                tracing::info!("serving a new TLS certificate");
            }
            Err(error) => tracing::warn!("keeping the TLS certificate in use: {error:#}"),
        }
        seen = pem;
    }
}

fn read(file: &Path) -> Result<Vec<u8>> {
    fs::read(file).with_context(|| format!("cannot read {}", file.display()))
}

fn read_pair((chain, key): &(PathBuf, PathBuf)) -> Result<[Vec<u8>; 2]> {
    Ok([read(chain)?, read(key)?])
}

fn parse_pair([chain, key]: &[Vec<u8>; 2]) -> Result<CertifiedKey> {
    let key = PrivateKeyDer::from_pem_slice(key).context("--tls-key holds no private key in PEM")?;
    CertifiedKey::from_der(certificates(chain, "--tls-cert")?, key, &default_provider())
        .context("--tls-cert and --tls-key do not belong together")
}

fn certificates(pem: &[u8], flag: &str) -> Result<Vec<CertificateDer<'static>>> {
    let found =
        CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok().filter(|found| !found.is_empty());
    found.with_context(|| format!("{flag} holds no certificate in PEM"))
}

/// The authorities that are trusted besides the system's, in PEM.
#[derive(Clone, Default)]
pub(crate) struct Roots(pub(crate) Vec<u8>);

impl Roots {
    pub(crate) fn read(file: Option<&Path>) -> Result<Self> {
        let Some(pem) = file.map(read).transpose()? else { return Ok(Self::default()) };
        certificates(&pem, "--tls-ca").map(|_| Self(pem))
    }

    /// A control node, with pings that notice a frozen one within three seconds.
    pub(crate) fn endpoint(&self, url: &str) -> Result<Endpoint> {
        let is_tls = url.starts_with("https://");
        ensure!(
            is_tls || url.starts_with("http://"),
            "`{url}` is not a URL; write one such as `http://127.0.0.1:7401`"
        );
        let mut endpoint = Endpoint::from_shared(url.to_owned()).with_context(|| format!("`{url}` is not a URL"))?;
        if is_tls {
            let own = (!self.0.is_empty()).then(|| Certificate::from_pem(&self.0));
            let has_no_system_roots = rustls_native_certs::load_native_certs().certs.is_empty();
            let config = ClientTlsConfig::new().timeout(Duration::from_secs(5)).ca_certificates(own);
            endpoint = endpoint.tls_config(if has_no_system_roots { config } else { config.with_native_roots() })?;
        }
        let second = Duration::from_secs(1);
        Ok(endpoint.connect_timeout(2 * second).http2_keep_alive_interval(second).keep_alive_timeout(2 * second))
    }
}
