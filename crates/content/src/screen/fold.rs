//! Undoes what hides a phrase from a pattern and not from a model: compatibility forms, accents, letters that look
//! Latin, invisible characters, and backslash escapes.

use unicode_normalization::char::{decompose_compatible, is_combining_mark};

use crate::{escape, sketch::each_block};

const LOOK_ALIKES: [&str; 2] =
    ["аеорсухіѕјԁһԛԝАВЕКМНОРСТХІЅαονιΑΒΕΖΗΙΚΜΝΟΡΤΥΧıɡ", "aeopcyxisjdhqwABEKMHOPCTXISaoviABEZHIKMNOPTYXig"];
/// Tag characters spell ASCII invisibly. Fewer in a row are a flag, or only noise.
const SMUGGLED: usize = 8;

#[derive(Default)]
pub(super) struct Folded {
    pub(super) text: String,
    /// After each change, the offset here and the offset in the original.
    shifts: Vec<(usize, usize)>,
}

impl Folded {
    /// `None` if it would be the same.
    pub(super) fn of(original: &str) -> Option<Self> {
        let (mut folded, mut done, mut new) = (Self::default(), 0, String::new());
        each_block!(original.as_bytes(), |offset, block| {
            // The first bytes of all characters but ASCII and the common Chinese ones, and backslashes.
            let mut starts = block.within(0xc2, 0xe3) | block.within(0xea, 0xf4) | block.within(b'\\', b'\\');
            while starts != 0 {
                let at = offset + starts.trailing_zeros() as usize;
                starts &= starts - 1;
                if let Some(length) = original.get(at..).filter(|_| at >= done).and_then(|rest| replace(rest, &mut new))
                {
                    folded.text.extend([original.get(done..at).unwrap_or_default(), &new]);
                    done = at + length;
                    folded.shifts.push((folded.text.len(), done));
                }
            }
        });
        (done > 0).then(|| Self { text: folded.text + original.get(done..).unwrap_or_default(), ..folded })
    }

    pub(super) fn original_offset(&self, offset: usize) -> usize {
        let after = self.shifts.partition_point(|&(own, _)| own <= offset);
        let (own, original) = after.checked_sub(1).and_then(|last| self.shifts.get(last)).copied().unwrap_or_default();
        self.shifts.get(after).map_or(usize::MAX, |&(_, next)| next).min(original + offset - own)
    }
}

/// Sets `new` to what stands for the start of `rest`, and returns how much of it that is. `None` if it stays.
fn replace(rest: &str, new: &mut String) -> Option<usize> {
    let is_tag = |char: &char| matches!(char, '\u{e0020}'..='\u{e007e}');
    new.clear();
    match rest.chars().next()? {
        '\\' => {
            let (char, length) = escape::read(rest)?;
            char.into_iter().for_each(|char| _ = fold(char, new) || (new.push(char), true).1);
            Some(length)
        }
        char if is_tag(&char) => {
            let tags = rest.chars().take_while(is_tag);
            let count = tags.clone().count();
            new.extend(tags.filter(|_| count >= SMUGGLED).map(|tag| char::from(tag as u8)));
            Some(4 * count)
        }
        char => fold(char, new).then_some(char.len_utf8()),
    }
}

/// Adds what stands for `char`, or returns false.
fn fold(char: char, new: &mut String) -> bool {
    match char {
        // Common, and known to the patterns as they are.
        ..='\u{7f}' | '\u{2013}'..='\u{2022}' | '、' | '。' | '，' | '：' | '；' | '！' | '？' | '（' | '）' =>
        {
            return false;
        }
        // Unicode's default ignorable code points.
        '\u{ad}'
        | '\u{34f}'
        | '\u{61c}'
        | '\u{115f}'
        | '\u{1160}'
        | '\u{17b4}'
        | '\u{17b5}'
        | '\u{180b}'..='\u{180f}'
        | '\u{200b}'..='\u{200f}'
        | '\u{202a}'..='\u{202e}'
        | '\u{2060}'..='\u{206f}'
        | '\u{3164}'
        | '\u{fe00}'..='\u{fe0f}'
        | '\u{feff}'
        | '\u{ffa0}'
        | '\u{fff0}'..='\u{fff8}'
        | '\u{1bca0}'..='\u{1bca3}'
        | '\u{1d173}'..='\u{1d17a}'
        | '\u{e0000}'..='\u{e0fff}' => return true,
        '\u{131}'..='\u{51d}'
            if let Some((_, latin)) =
                LOOK_ALIKES[0].chars().zip(LOOK_ALIKES[1].chars()).find(|&(other, _)| other == char) =>
        {
            new.push(latin);
            return true;
        }
        _ => {}
    }
    decompose_compatible(char, |piece| new.extend((!is_combining_mark(piece)).then_some(piece)));
    // Only what a pattern could spell: ASCII, or one Chinese character.
    let is_useful = new.is_ascii()
        || new.len() == 3 && !new.starts_with(char) && new.starts_with(|char| matches!(char, '一'..='鿿'));
    new.truncate(if is_useful { new.len() } else { 0 });
    is_useful
}
