//! Finds the value of `${secret:name}`, in the environment or else in a folder.

use std::{env, fs, io, path::PathBuf};

use policy::NamePart;

pub struct Secrets {
    folder: Option<PathBuf>,
}

impl Secrets {
    pub fn new(folder: Option<PathBuf>) -> Self {
        Self { folder }
    }

    pub(crate) fn lookup(&self, name: &[NamePart]) -> Result<String, String> {
        let (variable, file) = (variable(name), file(name));
        let from_folder = || match self.folder.as_ref().map(|folder| fs::read_to_string(folder.join(&file))) {
            Some(Err(error)) if error.kind() != io::ErrorKind::NotFound => {
                Err(format!("cannot read the secret `{file}`: {error}"))
            }
            found => Ok(found.and_then(Result::ok)),
        };
        let value = variable
            .as_ref()
            .and_then(|variable| env::var(variable).ok())
            .map_or_else(from_folder, |value| Ok(Some(value)))?;
        value
            .map(|value| value.trim_start_matches('\u{feff}').trim().to_owned())
            .filter(|value| !value.is_empty())
            .ok_or_else(|| {
                let set = variable.map(|variable| format!("set {variable}, or ")).unwrap_or_default();
                format!("there is no secret `{file}`; {set}put a file of that name in the folder given by --secrets")
            })
    }
}

/// `None` if a part from the caller would lose something in upper case or to `_`: `ann.lee` must not
/// be given the secret of `ann-lee`.
fn variable(name: &[NamePart]) -> Option<String> {
    let parts = name.iter().map(|part| match part {
        NamePart::Written(text) => Some(text.replace(['-', '.', '/'], "_")),
        NamePart::Inserted(text) => is_plain(text).then(|| text.clone()),
    });
    Some(format!("PAWLGATE_SECRET_{}", parts.collect::<Option<String>>()?.to_ascii_uppercase()))
}

fn is_plain(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
}

/// A part from the caller stays within one file name: all that could lead elsewhere is percent-encoded.
fn file(name: &[NamePart]) -> String {
    let encode = |(index, char): (usize, char)| match char {
        '.' if index == 0 => "%2E".into(),
        '/' | '\\' | '%' | '\0'..=' ' => format!("%{:02X}", u32::from(char)),
        _ => char.to_string(),
    };
    let parts = name.iter().map(|part| match part {
        NamePart::Written(text) => text.clone(),
        NamePart::Inserted(text) if text.is_empty() => "%".into(),
        NamePart::Inserted(text) => text.chars().enumerate().map(encode).collect(),
    });
    parts.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_caller_can_name_anothers_secret() {
        let name = |user: &str| [NamePart::Written("github/".into()), NamePart::Inserted(user.into())];
        assert_eq!(variable(&name("ann7")).unwrap(), "PAWLGATE_SECRET_GITHUB_ANN7");
        for (user, expected) in [
            ("Ann7", "github/Ann7"),
            ("a.b@x.io", "github/a.b@x.io"),
            ("../shop", "github/%2E.%2Fshop"),
            ("", "github/%"),
        ] {
            assert_eq!((variable(&name(user)), file(&name(user)).as_str()), (None, expected));
        }
    }
}
