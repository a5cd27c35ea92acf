//! nginx as a plain proxy with one worker and no log: the least that one hop can cost.

use std::{ffi::OsString, fs, net::TcpStream, path::Path, process::Command};

use anyhow::Result;
use testbed::{Process, find_program, free_port};

pub(crate) struct Nginx {
    pub(crate) url: String,
    pub(crate) process: Process,
}

impl Nginx {
    pub(crate) fn start(upstream: &str, folder: &Path, wrapper: &[OsString]) -> Result<Self> {
        let (port, upstream) = (free_port(), upstream.trim_start_matches("http://"));
        let scratch: String = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path nginx-{kind}; "))
            .concat();
        let config = format!(
            "daemon off; master_process off; pid nginx.pid; error_log stderr; worker_rlimit_nofile 16384;
             events {{ worker_connections 16384; }}
             http {{
               access_log off; keepalive_requests 1000000000; {scratch}
               client_max_body_size 0; client_body_buffer_size 4m; proxy_buffer_size 128k; proxy_buffers 8 128k;
               upstream mock {{ server {upstream}; keepalive 4096; keepalive_requests 1000000000; }}
               server {{
                 listen 127.0.0.1:{port} backlog=4096;
                 location / {{ proxy_pass http://mock; proxy_http_version 1.1; proxy_set_header Connection ''; }}
               }}
             }}"
        );
        fs::write(folder.join("nginx.conf"), config)?;
        let mut words = wrapper.iter().cloned().chain([find_program("nginx")?.into()]);
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words).arg("-p").arg(folder).args(["-c", "nginx.conf", "-e", "stderr"]);
        let mut process = Process::spawn(command, &folder.join("nginx.log"))?;
        process.wait_until(|_| TcpStream::connect(("127.0.0.1", port)).is_ok())?;
        Ok(Self { url: format!("http://127.0.0.1:{port}"), process })
    }
}
