use anyhow::{Result, ensure};
use control::{Oidc, ROLES};
use identity::{CodeFlow, Issuer, is_trustworthy_url};

use crate::tls::Roots;

#[derive(clap::Args)]
#[group(id = "oidc")]
pub(crate) struct Args {
    /// Take this issuer's tokens as admin tokens
    #[arg(long, value_name = "URL", requires = "oidc_audience", help_heading = HEADING)]
    oidc_issuer: Option<String>,
    /// Their `aud`, such as a client id; it must differ from that of agent tokens
    #[arg(long, value_name = "AUDIENCE", requires = "oidc_issuer", help_heading = HEADING)]
    oidc_audience: Option<String>,
    /// Where the keys are [default: found through discovery]
    #[arg(long, value_name = "URL", requires = "oidc_issuer", help_heading = HEADING)]
    oidc_jwks_url: Option<String>,
    /// For logging in to the console, if that client has one
    #[arg(long, value_name = "SECRET", requires = "oidc_issuer", help_heading = HEADING)]
    oidc_client_secret: Option<String>,
    /// What the console asks the issuer for
    #[arg(long, value_name = "SCOPES", default_value = "openid profile email", requires = "oidc_issuer", help_heading = HEADING)]
    oidc_scopes: String,
    /// Give a group's members a role; repeat for several
    #[arg(long, value_name = "GROUP=ROLE", value_parser = group_role, requires = "oidc_issuer", help_heading = HEADING)]
    oidc_role: Vec<(String, String)>,
    /// The claim under which changes are recorded
    #[arg(long, value_name = "CLAIM", default_value = "sub", requires = "oidc_issuer", help_heading = HEADING)]
    oidc_name_claim: String,
    /// The claim that lists an operator's groups
    #[arg(long, value_name = "CLAIM", default_value = "groups", requires = "oidc_issuer", help_heading = HEADING)]
    oidc_groups_claim: String,
    /// The claim that lists roles, besides those of --oidc-role
    #[arg(long, value_name = "CLAIM", default_value = "pawlgate_roles", requires = "oidc_issuer", help_heading = HEADING)]
    oidc_roles_claim: String,
    /// The claim that, where it is present, limits an operator to some tenants
    #[arg(long, value_name = "CLAIM", default_value = "pawlgate_tenants", requires = "oidc_issuer", help_heading = HEADING)]
    oidc_tenants_claim: String,
}

const HEADING: &str = "Operators from OIDC";

fn group_role(text: &str) -> Result<(String, String), String> {
    let pair = text.rsplit_once('=').filter(|(_, role)| ROLES.contains(role));
    pair.map(|(group, role)| (group.into(), role.into()))
        .ok_or_else(|| format!("write GROUP=ROLE, with one of {}", ROLES.join(", ")))
}

impl Args {
    pub(super) fn settings(self, roots: &Roots) -> Result<Option<(Oidc, CodeFlow)>> {
        let Some((url, audience)) = self.oidc_issuer.zip(self.oidc_audience) else { return Ok(None) };
        let keys_from = self.oidc_jwks_url.as_ref().unwrap_or(&url);
        ensure!(
            keys_from.parse().is_ok_and(|url| is_trustworthy_url(&url)),
            "`{keys_from}` is neither an `https://` URL nor one on this machine"
        );
        let issuer = Issuer { url, audience, jwks_url: self.oidc_jwks_url };
        let flow = CodeFlow {
            issuer: issuer.clone(),
            client_secret: self.oidc_client_secret,
            scopes: self.oidc_scopes,
            extra_roots: roots.0.clone(),
        };
        Ok(Some((
            Oidc {
                issuer,
                name_claim: self.oidc_name_claim,
                groups_claim: self.oidc_groups_claim,
                roles_claim: self.oidc_roles_claim,
                tenants_claim: self.oidc_tenants_claim,
                group_roles: self.oidc_role,
                extra_roots: roots.0.clone(),
            },
            flow,
        )))
    }
}
