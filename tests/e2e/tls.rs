//! TLS on every port and to every server, under an authority of the test's own.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use serde_json::{Value, json};
use testbed::{Node, Pawlgate, Postgres, Redis, free_port};

use crate::support::*;

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, name);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// Writes `ca.pem`, `cert.pem` and `key.pem`.
    fn issue(&self, folder: &Path) {
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap().signed_by(&key, &self.0).unwrap();
        for (name, pem) in [("ca.pem", self.0.pem()), ("cert.pem", certificate.pem()), ("key.pem", key.serialize_pem())]
        {
            fs::write(folder.join(name), pem).unwrap();
        }
    }

    fn client(&self) -> reqwest::Client {
        reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only([reqwest::Certificate::from_pem(self.0.pem().as_bytes()).unwrap()])
            .build()
            .unwrap()
    }

    async fn finds_ready(&self, node: &Node) -> bool {
        self.client().get(format!("{}/readyz", https(node))).send().await.is_ok_and(|response| response.status() == 200)
    }
}

fn https(node: &Node) -> String {
    node.url.replace("http:", "https:")
}

fn with_tls(authority: &Authority) -> Pawlgate {
    let mut pawlgate = pawlgate();
    authority.issue(&pawlgate.path(""));
    pawlgate.env.extend(
        [("CERT", "cert.pem"), ("KEY", "key.pem"), ("CA", "ca.pem")]
            .map(|(name, file)| (format!("PAWLGATE_TLS_{name}"), file.into())),
    );
    pawlgate
}

#[tokio::test(flavor = "multi_thread")]
async fn a_call_passes_a_cluster_that_speaks_only_tls() {
    let (authority, servers) = (Authority::new("ours"), tempfile::tempdir().unwrap());
    authority.issue(servers.path());
    let [cert, key] = ["cert.pem", "key.pem"].map(|name| servers.path().join(name).display().to_string());
    let redis_port = free_port().to_string();
    let _redis = Redis::start(&[
        "--port",
        "0",
        "--tls-port",
        &redis_port,
        "--tls-cert-file",
        &cert,
        "--tls-key-file",
        &key,
        "--tls-auth-clients",
        "no",
    ])
    .unwrap();
    // Postgres wants a key that only its own user can read.
    fs::set_permissions(servers.path(), fs::Permissions::from_mode(0o755)).unwrap();
    fs::set_permissions(&key, fs::Permissions::from_mode(0o600)).unwrap();
    Postgres::give_to_its_user(Path::new(&key)).unwrap();
    let postgres =
        Postgres::start(&["ssl=on", &format!("ssl_cert_file={cert}"), &format!("ssl_key_file={key}")]).unwrap();
    let postgres_url = format!("{}?sslmode=verify-full", postgres.url);

    // The upstream that speaks TLS is a `run` in front of the mock.
    let (mock, front) = (Upstream::start(&["a"]).await, with_tls(&authority));
    fs::write(front.path("policy.yaml"), mock.open_policy("identity: {anonymous: {user: u, tenant: t}}")).unwrap();
    let upstream = front.spawn(&["run", "policy.yaml", "--admin-listen=127.0.0.1:0"]).unwrap();
    eventually("the upstream is ready", async || authority.finds_ready(&upstream).await).await;
    assert_eq!(front.column(&["nodes", "list"], "name"), json!(["run"]));

    let (mut pawlgate, ports) = (with_tls(&authority), [free_port(), free_port()]);
    fs::write(pawlgate.path("secret"), "a secret that is long enough to be one").unwrap();
    let control = [
        "control",
        "--postgres",
        &postgres_url,
        "--secret-file=secret",
        &format!("--peers=127.0.0.1:{},127.0.0.1:{}", ports[0], ports[1]),
    ];
    let controls = ports.map(|port| pawlgate.spawn_at(port, &control).unwrap());
    eventually("the cluster is founded", async || authority.finds_ready(&controls[1]).await).await;
    let token = pawlgate.run(&["control", "admin-token", "--secret-file=secret"]).unwrap();
    pawlgate.env.extend([("PAWLGATE_CONTROL".into(), https(&controls[1])), ("PAWLGATE_ADMIN_TOKEN".into(), token)]);
    pawlgate
        .apply(&mock.open_policy("").replace(&format!("http://127.0.0.1:{}", mock.port), &https(&upstream)))
        .unwrap();
    let join = pawlgate.run(&["nodes", "token"]).unwrap();
    let enforcer = pawlgate
        .spawn(&["enforcer", "--join-token", &join, "--redis", &format!("rediss://127.0.0.1:{redis_port}")])
        .unwrap();
    eventually("the enforcer is ready", async || authority.finds_ready(&enforcer).await).await;

    let call =
        json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "a", "arguments": {"n": 1}}});
    let request =
        authority.client().post(format!("{}/mcp", https(&enforcer))).bearer_auth(pawlgate.token("ann", "")).json(&call);
    assert_eq!(request.send().await.unwrap().json::<Value>().await.unwrap()["result"]["isError"], false);
    assert_eq!((mock.arguments(), pawlgate.export().len()), (vec![json!({"n": 1})], 1));
    assert!(!enforcer.is_ready() && !controls[0].is_ready(), "a port answers without TLS");

    // Another authority's word is not taken.
    fs::write(pawlgate.path("other.pem"), Authority::new("theirs").0.pem()).unwrap();
    assert_contains(&pawlgate.error(&["nodes", "list", "--tls-ca=other.pem"]), "UnknownIssuer");
    assert_contains(
        &pawlgate.error(&[control.as_slice(), &["--listen=127.0.0.1:0", "--tls-ca=other.pem"]].concat()),
        "UnknownIssuer",
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_certificate_is_reloaded_and_a_broken_one_is_not() {
    let (first, second) = (Authority::new("first"), Authority::new("second"));
    let pawlgate = with_tls(&first);
    fs::write(pawlgate.path("policy.yaml"), "tools: {a: {effect: read}}\nrules: []").unwrap();
    let mut node = pawlgate.spawn(&["run", "policy.yaml", "--admin-listen=127.0.0.1:0"]).unwrap();
    eventually("it is ready", async || first.finds_ready(&node).await).await;

    fs::write(pawlgate.path("key.pem"), KeyPair::generate().unwrap().serialize_pem()).unwrap();
    node.process.wait_until(|process| process.log().contains("do not belong together")).unwrap();
    assert!(first.finds_ready(&node).await && !second.finds_ready(&node).await);

    second.issue(&pawlgate.path(""));
    eventually("it serves the new certificate", async || second.finds_ready(&node).await).await;
    assert!(!first.finds_ready(&node).await);
}
