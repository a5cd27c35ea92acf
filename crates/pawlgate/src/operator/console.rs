use anyhow::Result;
use api::{CreateLoginRequest, CreateLoginResponse};
use serde_json::json;

use super::{Client, Connection};
use crate::output::{Output, some};

pub(crate) async fn execute(connection: Connection, output: Output) -> Result<()> {
    let (mut client, node) = connection.locate().await?;
    let url = link(&mut client, &node).await?;
    Ok(output.print(&json!({"url": url}), &url)?)
}

pub(crate) async fn link(client: &mut Client, node: &str) -> Result<String> {
    let CreateLoginResponse { token, public_url } = client.create_login(CreateLoginRequest {}).await?.into_inner();
    Ok(format!("{}/login?code={token}", some(public_url.as_str()).unwrap_or(node).trim_end_matches('/')))
}
