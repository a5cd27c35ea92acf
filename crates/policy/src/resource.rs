//! Resources and the patterns that match them.
//!
//! Both are rendered to bytes in which the policy's own `/` and `*` have meaning and a value's have
//! none: a value's separators become sequences that no UTF-8 text contains.

use smallvec::SmallVec;

use crate::{
    glob::{wildcard, wildcards_overlap},
    template::{self, Part, Template},
    vars::{Fault, Vars},
};

const STAR: u8 = 0xFE;
const ESCAPE: u8 = 0xFF;
const MAX_VALUE: usize = 4096;

pub(crate) type Rendered = SmallVec<[u8; 96]>;

/// What a call to a tool touches.
#[derive(Debug)]
pub(crate) struct Resource {
    pub(crate) template: Template,
    /// `/`, and the punctuation with which the template parts two values within a segment.
    separators: Vec<u8>,
}

/// In a pattern `*` stays within its segment, except at the very end, where it takes all the rest.
#[derive(Debug)]
pub(crate) struct Pattern(pub(crate) Template);

impl Resource {
    pub(crate) fn parse(source: &str) -> Result<Self, String> {
        let template = Template::parse(source)?;
        let mut separators = vec![b'/'];
        for (index, _) in template.0.iter().enumerate().filter(|(_, part)| matches!(part, Part::Slot(_))) {
            let between = match template.0.get(index + 1..) {
                Some([Part::Slot(_), ..]) => "",
                Some([Part::Text(text), Part::Slot(_), ..]) if !text.contains('/') => text,
                _ => continue,
            };
            let before = separators.len();
            separators.extend(between.bytes().filter(u8::is_ascii_punctuation));
            if separators.len() == before {
                return Err(
                    "two values need `/` or other punctuation between them, or one could pass for the other".into()
                );
            }
        }
        Ok(Self { template, separators })
    }

    pub(crate) fn render(&self, vars: &Vars) -> Result<Rendered, Fault> {
        self.fill(&self.template, false, |path| self.value(path, vars).map(Some))
    }

    /// `template` as bytes. A slot for which `value` has nothing becomes a wildcard.
    fn fill(
        &self,
        template: &Template,
        is_pattern: bool,
        value: impl Fn(&str) -> Result<Option<Rendered>, Fault>,
    ) -> Result<Rendered, Fault> {
        let mut rendered = Rendered::new();
        for part in &template.0 {
            match part {
                Part::Text(text) => {
                    rendered.extend(text.bytes().map(|byte| if is_pattern && byte == b'*' { STAR } else { byte }))
                }
                Part::Slot(path) => rendered.extend_from_slice(value(path)?.as_deref().unwrap_or(&[STAR])),
            }
        }
        Ok(rendered)
    }

    fn value(&self, path: &str, vars: &Vars) -> Result<Rendered, Fault> {
        vars.require_known(path)?;
        let text = template::text(path, vars.find(path))?;
        if text.is_empty() {
            return Err(template::fault(path, "is empty"));
        }
        if text.len() > MAX_VALUE {
            return Err(template::fault(path, "is longer than 4,096 bytes"));
        }
        // It would be harmless here, but the tool may well resolve it.
        if text.contains('.') && text.split(['/', '\\']).any(|segment| matches!(segment, "." | "..")) {
            return Err(template::fault(path, "must not have `.` or `..` as a part of a path"));
        }
        let mut rendered = Rendered::new();
        for byte in text.bytes() {
            if self.separators.contains(&byte) {
                rendered.extend([ESCAPE, 0x80 | byte >> 4, 0x80 | byte & 0xF]);
            } else {
                rendered.push(byte);
            }
        }
        Ok(rendered)
    }
}

impl Pattern {
    pub(crate) fn matches(&self, resource: &Resource, rendered: &[u8], vars: &Vars) -> Result<bool, Fault> {
        let pattern = resource.fill(&self.0, true, |path| resource.value(path, vars).map(Some))?;
        Ok(self.segments_agree(&pattern, rendered, wildcard))
    }

    /// Whether it matches for some arguments, and without `vars` for some caller too.
    pub(crate) fn may_match(&self, resource: &Resource, vars: Option<&Vars>) -> bool {
        let known =
            |path: &str| vars.filter(|_| !path.starts_with("args.")).map(|vars| resource.value(path, vars)).transpose();
        match (resource.fill(&self.0, true, known), resource.fill(&resource.template, false, known)) {
            (Ok(pattern), Ok(rendered)) => self.segments_agree(&pattern, &rendered, wildcards_overlap),
            _ => false,
        }
    }

    fn segments_agree(&self, pattern: &[u8], rendered: &[u8], agree: fn(&[u8], &[u8], u8) -> bool) -> bool {
        let is_slash = |byte: &u8| *byte == b'/';
        let mut segments = rendered.split(is_slash);
        pattern.split(is_slash).all(|wanted| segments.next().is_some_and(|segment| agree(wanted, segment, STAR)))
            && (segments.next().is_none() || matches!(self.0.0.last(), Some(Part::Text(text)) if text.ends_with('*')))
    }
}
