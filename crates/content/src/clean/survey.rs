//! One search of a whole text. If that is JSON, it tells the few values that need a search of their own.

use std::ops::Range;

use super::Cleaner;
use crate::{json, screen::Hit, sketch::Sketch, span_in};

pub(super) struct Survey<'a> {
    pub(super) spans: Vec<Hit<'a>>,
    pub(super) passages: Vec<Hit<'a>>,
    /// These may match once the values before them are out of sight.
    near_misses: Vec<Hit<'a>>,
    reads_keys: bool,
    is_anchored: bool,
}

/// What to look at among the values of a structure.
pub(super) struct Leads<'a> {
    text: &'a str,
    /// In order, and apart.
    regions: Vec<Range<usize>>,
    pub(super) reads_keys: bool,
}

impl<'a> Cleaner<'a> {
    pub(super) fn survey(&self, sketch: &Sketch) -> Survey<'a> {
        let (passages, near_misses) = self.screen.map(|screen| screen.passages(sketch)).unwrap_or_default();
        Survey {
            spans: self.redactor.map(|redactor| redactor.spans(sketch)).unwrap_or_default(),
            passages,
            near_misses,
            reads_keys: self.redactor.is_some_and(|redactor| redactor.reads_keys(sketch)),
            is_anchored: self.redactor.is_some_and(|it| it.is_anchored) || self.screen.is_some_and(|it| it.is_anchored),
        }
    }
}

impl Survey<'_> {
    /// `None` if no value can hold anything.
    pub(super) fn leads<'t>(&self, sketch: &Sketch<'t>) -> Option<Leads<'t>> {
        let (text, mut regions) = (sketch.text, Vec::new());
        // Also those that were passed over for the name before them, which may be another value's.
        let secrets = sketch.secrets.get().into_iter().flat_map(|found| &found.spans);
        let hits = self.spans.iter().chain(&self.passages).chain(&self.near_misses).map(|(span, _)| span);
        let mut found = Vec::from_iter(hits.chain(secrets).cloned().chain(self.is_anchored.then_some(0..text.len())));
        found.sort_unstable_by_key(|span| span.start);
        found.into_iter().for_each(|span| crate::sketch::add_region(&mut regions, span));
        let is_quiet = regions.is_empty() && !self.reads_keys && !json::has_escapes(text);
        (!is_quiet).then_some(Leads { text, regions, reads_keys: self.reads_keys })
    }
}

impl Leads<'_> {
    pub(super) fn point_to(&self, scalar: &json::Scalar) -> bool {
        let own = span_in(self.text, scalar.json);
        let next = self.regions.get(self.regions.partition_point(|region| region.end <= own.start));
        next.is_some_and(|region| region.start < own.end) || json::has_escapes(scalar.json)
    }
}
