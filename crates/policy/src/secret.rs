use identity::Caller;

use crate::{
    template::{self, Part, Template},
    vars::Found,
};

/// Text with `${secret:name}` in it. The policy holds only the names; an enforcer has the values.
#[derive(Clone, Debug, PartialEq)]
pub struct SecretText(Vec<Piece>);

#[derive(Clone, Debug, PartialEq)]
enum Piece {
    Text(String),
    Secret(Template),
}

/// A stretch of a secret's name.
pub enum NamePart {
    Written(String),
    /// Put in from the caller's token, so it must not be able to name another's secret.
    Inserted(String),
}

impl SecretText {
    pub(crate) fn parse(source: &str) -> Result<Self, String> {
        let (mut pieces, mut rest) = (Vec::new(), source);
        while let Some((before, after)) = rest.split_once("${") {
            let after = after.strip_prefix("secret:").ok_or("only `${secret:name}` can follow `${`")?;
            let mut depth = 1;
            let closes = |char| {
                depth += i32::from(char == '{') - i32::from(char == '}');
                depth == 0
            };
            let (name, after) = after.split_once(closes).ok_or("`${secret:` is not closed")?;
            pieces.extend([Piece::Text(before.into()), Piece::Secret(parse_name(name)?)]);
            rest = after;
        }
        pieces.push(Piece::Text(rest.into()));
        Ok(Self(pieces))
    }

    /// The text, if it names no secret.
    pub fn plain(&self) -> Option<&str> {
        match self.0.as_slice() {
            [Piece::Text(text)] => Some(text),
            _ => None,
        }
    }

    pub fn depends_on_caller(&self) -> bool {
        self.0.iter().any(|piece| matches!(piece, Piece::Secret(name) if name.slots().next().is_some()))
    }

    /// Fills in each secret with what `lookup` finds under its name.
    pub fn resolve(
        &self,
        caller: Option<&Caller>,
        mut lookup: impl FnMut(&[NamePart]) -> Result<String, String>,
    ) -> Result<String, String> {
        let part = |part: &Part| match part {
            Part::Text(text) => Ok(NamePart::Written(text.clone())),
            Part::Slot(path) => {
                let found = caller.and_then(|caller| find(caller, path));
                template::text(path, found).map(|text| NamePart::Inserted(text.into())).map_err(|fault| fault.message)
            }
        };
        let pieces = self.0.iter().map(|piece| match piece {
            Piece::Text(text) => Ok(text.clone()),
            Piece::Secret(name) => lookup(&name.0.iter().map(part).collect::<Result<Vec<_>, _>>()?),
        });
        pieces.collect()
    }
}

fn parse_name(name: &str) -> Result<Template, String> {
    let template = Template::parse(name)?;
    let is_plain = |text: &str| text.chars().all(|char| char.is_ascii_alphanumeric() || "_-./".contains(char));
    let is_allowed = |part: &Part| match part {
        Part::Text(text) => is_plain(text) && !text.contains(".."),
        Part::Slot(path) => {
            matches!(path.as_str(), "caller.user" | "caller.tenant" | "caller.agent")
                || path.starts_with("caller.claims.")
        }
    };
    let stands_alone = |segment: &str| segment.matches('{').count() <= 1;
    if name.is_empty()
        || name.starts_with('/')
        || !template.0.iter().all(is_allowed)
        || !name.split('/').all(stands_alone)
    {
        return Err(
            "a secret's name is letters, digits and `_-./`, with the caller's `user`, `tenant`, `agent` or `claims.…` \
                    in braces, one at most between two `/`"
                .into(),
        );
    }
    Ok(template)
}

fn find<'a>(caller: &'a Caller, path: &str) -> Option<Found<'a>> {
    match path.strip_prefix("caller.")? {
        "user" => Some(Found::Text(&caller.user)),
        "tenant" => Some(Found::Text(&caller.tenant)),
        "agent" => Some(Found::Text(&caller.agent)),
        claim => claim.split('.').skip(1).try_fold(&caller.claims, |value, key| value.get(key)).map(Found::Json),
    }
}
