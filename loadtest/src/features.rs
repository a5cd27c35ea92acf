//! Times the features that no other scenario does, each at a small, a usual and a large size.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use memchr::memmem;
use serde_json::json;
use testbed::{Pawlgate, Postgres, free_port};

use crate::{
    client::{Http, Request, Tls},
    mock::Mock,
    report::{Report, percentile},
    workload::{Shape, TOOL, USUAL},
};

const SIZES: [u32; 3] = [10, 1000, 10_000];

pub(crate) async fn measure(binary: &Path) -> Result<Report> {
    let (mock, postgres) = (Mock::start(([127, 0, 0, 1], 0).into(), String::new())?, Postgres::start(&[])?);
    let (url, own) = (format!("http://127.0.0.1:{}", mock.port), std::env::current_exe()?);
    let names = [
        "`policy check` of N tools and rules",
        "`run` until it is ready, with N tools and rules",
        "`tools/list` of N tools",
        "An SQL tool that returns N rows",
        "A stdio tool that returns N × 100 bytes",
    ];
    let mut rows = names.map(|name| vec![json!(name)]);
    for size in SIZES {
        eprintln!("N = {size}");
        mock.list(size);
        let mut pawlgate = Pawlgate::new(binary)?;
        pawlgate.env.push(("PAWLGATE_SECRET_DB".into(), postgres.url.clone()));
        let upstreams = format!(
            "upstreams:\n  db: {{postgres: '${{secret:db}}'}}\n  local: {{command: {}, prefix: local_, sandbox: {{read: {}}}}}\n",
            json!([own, "serve-stdio"]),
            json!([own])
        );
        let tools = format!(
            "\ntools:\n  local_{TOOL}: {{upstream: local, effect: read, poll: true}}\n  rows: {{upstream: db, effect: read, poll: true, max_rows: {size}, \
             description: Rows, sql: 'select n, md5(n::text), now() from generate_series(1, {size}) n'}}\n"
        );
        let policy = Shape { rules: size, more_rules: "  - allow: {}\n", limits: "", ..USUAL }.policy(&url);
        std::fs::write(
            pawlgate.path("policy.yaml"),
            policy.replacen("upstreams:\n", &upstreams, 1).replacen("\ntools:\n", &tools, 1),
        )?;

        let check = median(5, async |_| pawlgate.run(&["policy", "check", "policy.yaml"]).map(drop)).await?;
        let began = Instant::now();
        let mut node =
            pawlgate.spawn(&["run", "policy.yaml", "--admin-listen", &format!("127.0.0.1:{}", free_port())])?;
        node.wait_ready()?;
        let start = began.elapsed();
        let token = pawlgate.run(&["token", "--user=ann", "--tenant=acme"])?;
        let mut http = Http::connect(&node.url.parse()?, &Tls::new(Vec::new())?).await?;
        let mut ask = async |method, name: &str, arguments: serde_json::Value, wanted: &str| {
            let params = format!(r#""name":"{name}","arguments":{arguments},"#);
            let once = async |number| {
                let request = Request { token: &token, conversation: number, order: 0, number, note: "" };
                let body = http.rpc(&request, method, name, &params).await?.body;
                ensure!(
                    memmem::rfind(body, wanted.as_bytes()).is_some(),
                    "{method} {name} failed: {:.600}",
                    String::from_utf8_lossy(body)
                );
                Ok(())
            };
            median(21, once).await
        };
        let times = [
            check,
            start,
            ask("tools/list", "", json!({}), &format!("tool{}", size - 2)).await?,
            ask("tools/call", "rows", json!({}), "md5").await?,
            ask("tools/call", &format!("local_{TOOL}"), json!({"bytes": size * 100}), r#""isError":false"#).await?,
        ];
        rows.iter_mut().zip(times).for_each(|(row, time)| row.push(json!(time.as_secs_f64() * 1e3)));
    }
    Ok(Report { rows: rows.into(), ..Report::new("Other features", &["Median ms", "N = 10", "1,000", "10,000"]) })
}

async fn median(count: u64, mut work: impl AsyncFnMut(u64) -> Result<()>) -> Result<Duration> {
    let mut times = Vec::new();
    for number in 0..count {
        let began = Instant::now();
        work(number).await?;
        times.push(began.elapsed());
    }
    Ok(percentile(&mut times, 50))
}
