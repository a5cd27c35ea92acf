use content::json::{self, Object};
use engine::Failure;
use identity::Caller;
use serde_json::value::RawValue;

use super::{Abilities, Asker, Era, Server, wire};

const MAX_PAGES: usize = 1000;
/// A listing must fit in a message to the control plane.
const MAX_LISTING: usize = 16 << 20;

/// A method, and the member of its result that holds the list.
#[derive(Clone, Copy, PartialEq)]
pub struct List(pub &'static str, pub &'static str);

impl List {
    pub const TOOLS: Self = Self("tools/list", "tools");
    pub const PROMPTS: Self = Self("prompts/list", "prompts");
    pub const RESOURCES: Self = Self("resources/list", "resources");
    pub const TEMPLATES: Self = Self("resources/templates/list", "resourceTemplates");
}

impl Server {
    /// All pages of a list, as one JSON array. Some servers list a tool only for a client that it can ask things of.
    pub async fn list(
        &self,
        caller: &Caller,
        List(method, member): List,
        abilities: Abilities,
    ) -> Result<String, Failure> {
        let (mut items, mut cursors, asker) =
            (String::from("["), Vec::<String>::new(), Asker { abilities, ..Asker::nobody() });
        loop {
            let page = self.request(caller, &asker, |way, headers| {
                let mut params = Object::default();
                cursors.last().into_iter().for_each(|cursor| params.set("cursor", cursor.as_str()));
                if way.era == Era::Modern {
                    params.set("_meta", wire::own_meta());
                    wire::set_modern_headers(headers, method);
                }
                wire::request(way.id.unwrap_or("0"), method, &params.text()).into()
            });
            let page = page.await?;
            if page.error_code() == Some(wire::error::UNKNOWN_METHOD) && cursors.is_empty() {
                return Ok("[]".into());
            }
            let result = page.result()?;
            let listed = serde_json::from_str::<Vec<&RawValue>>(result.get(member).unwrap_or_default());
            for item in listed.map_err(|_| Failure::rejected(format!("its answer to `{method}` has no `{member}`")))? {
                items.extend([if items.len() > 1 { "," } else { "" }, item.get()]);
            }
            match result
                .get("nextCursor")
                .filter(|cursor| json::string(cursor).is_some_and(|cursor| !cursor.is_empty()))
            {
                _ if items.len() + cursors.iter().map(String::len).sum::<usize>() > MAX_LISTING => {
                    return Err(Failure::rejected(format!("its list of {member} is larger than 16 MiB")));
                }
                None => return Ok(items + "]"),
                Some(next) if cursors.len() == MAX_PAGES || cursors.iter().any(|seen| seen == next) => {
                    return Err(Failure::rejected(format!(
                        "its list of {member} never ends: it repeats a cursor, or has more than 1,000 pages"
                    )));
                }
                Some(next) => cursors.push(next.into()),
            }
        }
    }
}
