use api::*;
use maud::{Markup, html};

use crate::{
    page::{Page, badge, panel, table},
    policies,
    text::{Line, Sentence, number, when},
    visitor::Visitor,
};

pub(crate) async fn show(visitor: Visitor) -> Page {
    let (cluster, nodes, policies) = tokio::join!(
        async { visitor.api().get_cluster(GetClusterRequest {}).await },
        async { visitor.api().list_nodes(ListNodesRequest {}).await },
        async { visitor.api().list_policies(ListPoliciesRequest {}).await },
    );
    let latest = policies.map(|it| it.into_inner().latest).unwrap_or_default();
    let body = html! {
        .heading { h1 { "Fleet" } }
        #fleet data-live="/fleet" {
            (panel("Control nodes", cluster, |it| members(&it.members)))
            (panel("Enforcers", nodes, |it| enforcers(it.nodes, &latest)))
        }
    };
    visitor.page("Fleet", "Fleet", body)
}

fn members(members: &[Member]) -> Markup {
    let none = "This node belongs to no cluster yet. Start its peers, or add it with `pawlgate cluster add`.";
    table(&["Address", "State", "Enforcers", "Raft log applied"], members, none, |it| {
        let tone = match it.state.as_str() {
            "leader" => "good",
            "follower" => "plain",
            "unreachable" => "bad",
            _ => "warn",
        };
        html! {
            td { code { (Line(&it.url)) } }
            td { (badge(tone, &it.state)) @if tone != "bad" && !it.has_quorum { " " (badge("bad", "no quorum")) } }
            td data-label="enforcers" { (it.enforcers) }
            td data-label="applied" { (number(it.applied_index)) }
        }
    })
}

fn enforcers(mut nodes: Vec<Node>, latest: &[Version]) -> Markup {
    nodes.sort_by(|a, b| (!a.live, &a.policy, &a.name).cmp(&(!b.live, &b.policy, &b.name)));
    let none = "No enforcer has joined. `pawlgate nodes token` makes a join token for `pawlgate enforcer`.";
    table(&["Name", "State", "Policy", "Ledger", "Software", "Control node"], &nodes, none, |it| {
        let own = latest.iter().find(|latest| latest.policy == it.policy);
        let is_behind = own.is_some_and(|own| !own.shadow && own.version > it.applied_version);
        html! {
                    td title=(it.id) { (Line(&it.name)) }
                    td {
                        @if it.revoked { (badge("plain", "revoked")) } @else if it.live { (badge("good", "live")) }
                        @else { (badge("bad", "away")) span.faint { " seen " (when(it.last_seen_us)) } }
                    }
                    td {
                        a href=(policies::address(&it.policy, it.applied_version)) { (Line(&it.policy)) ", version " (it.applied_version) }
                        @if let Some(stage) = own.filter(|own| own.version == it.applied_version).and_then(Version::stage) { span.faint { ", " (stage) } }
        @if is_behind && !it.revoked { " " (badge("warn", "behind")) }
                        @if !it.nack.is_empty() { p.notice.bad { (Sentence(&it.nack)) } }
                    }
                    td data-label="ledger" { @if it.shared_ledger { "Redis" } @else if it.live { "its own" } }
                    td { (Line(&it.software)) }
                    td.faint { (Line(&it.control)) }
                }
    })
}
