use std::sync::Arc;

use identity::{Caller, ClaimNames, Issuer, Trust, is_trustworthy_url};
use url::Url;

use crate::{Diagnostics, Identity, document};

const DEFAULT_DELEGATION_DEPTH: u32 = 3;

pub(super) fn compile(written: &document::Identity, faults: &mut Diagnostics) -> Identity {
    for issuer in &written.issuers {
        let keys_from = issuer.jwks_url.get().unwrap_or(&issuer.url);
        if !Url::parse(keys_from).is_ok_and(|url| is_trustworthy_url(&url)) {
            faults.add(
                keys_from.place,
                "an issuer's keys must come from an `https://` URL, or over `http://` from this machine",
            );
        }
        if issuer.audience.is_empty() {
            faults.add(issuer.audience.place, "`audience` must not be empty");
        }
    }
    if let Some(anonymous) = written.anonymous.get().filter(|it| it.user.is_empty() || it.tenant.is_empty()) {
        faults.add(anonymous.place, "`anonymous` needs a user and a tenant");
    }
    let issuer = |it: &document::Issuer| Issuer {
        url: it.url.value.clone(),
        audience: it.audience.value.clone(),
        jwks_url: it.jwks_url.value(),
    };
    let names = &written.claims;
    let claims = ClaimNames {
        user: names.user.value(),
        tenant: names.tenant.value(),
        agent: names.agent.value(),
        conversation: names.conversation.value(),
        roles: names.roles.value(),
        scopes: names.scopes.value(),
    };
    Identity {
        trust: Trust { issuers: written.issuers.iter().map(issuer).collect(), claims },
        anonymous: written.anonymous.get().map(|it| Arc::new(Caller::anonymous(&it.user, &it.tenant))),
        service_accounts: written.service_accounts.clone(),
        workloads: written.workloads.clone(),
        max_delegation_depth: written.max_delegation_depth.value().unwrap_or(DEFAULT_DELEGATION_DEPTH),
    }
}
