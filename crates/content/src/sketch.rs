//! One pass over a text, 64 bytes at a time, which finds the few places that detectors must look at.

use std::ops::Range;

use wide::i8x16;

/// The shortest stretch without spaces that can be a token of a known shape, or a phrase in Base64.
const LONG_RUN: usize = 20;
/// The fewest digits that a phone number, the shortest of the numbers, has.
const MANY_DIGITS: u32 = 7;

/// 64 bytes of a text. Its classes come as one bit a byte.
#[derive(Clone, Copy)]
pub(crate) struct Block([i8x16; 4]);

pub(crate) struct Sketch<'a> {
    pub(crate) text: &'a str,
    /// The same bytes, with ASCII letters in lower case.
    pub(crate) lower: Vec<u8>,
    /// Of ASCII, without spaces or double quotes.
    pub(crate) long_runs: Vec<Range<usize>>,
    /// Each holds all that lies within a block of a crowd of digits.
    pub(crate) numeric: Vec<Range<usize>>,
    pub(crate) is_ascii: bool,
}

impl Block {
    /// Gives `see` each block with its offset, until it returns false. The last is filled up with spaces.
    #[inline(always)]
    pub(crate) fn each(text: &[u8], mut see: impl FnMut(usize, Self) -> bool) {
        let ((whole, rest), mut last) = (text.as_chunks::<64>(), [b' '; 64]);
        last.get_mut(..rest.len()).unwrap_or_default().copy_from_slice(rest);
        for index in 0..text.len().div_ceil(64) {
            let quarters = whole.get(index).unwrap_or(&last).as_chunks::<16>().0;
            let lane =
                |index: usize| i8x16::from_array(quarters.get(index).copied().unwrap_or_default().map(u8::cast_signed));
            if !see(64 * index, Self([lane(0), lane(1), lane(2), lane(3)])) {
                return;
            }
        }
    }

    /// The bytes from `first` to `last`.
    #[inline(always)]
    pub(crate) fn within(self, first: u8, last: u8) -> u64 {
        self.bits(|lane| within(lane, first, last))
    }

    #[inline(always)]
    pub(crate) fn non_ascii(self) -> u64 {
        self.bits(|lane| lane)
    }

    #[inline(always)]
    fn lower(self) -> Self {
        let [a, b, c, d] = self.0;
        let lower = |lane| lane | (within(lane, b'A', b'Z') & i8x16::splat(0x20));
        Self([lower(a), lower(b), lower(c), lower(d)])
    }

    #[inline(always)]
    fn bits(self, class: impl Fn(i8x16) -> i8x16) -> u64 {
        let ([a, b, c, d], bits) = (self.0, |lane| u64::from(class(lane).to_bitmask()));
        bits(a) | bits(b) << 16 | bits(c) << 32 | bits(d) << 48
    }
}

#[inline(always)]
fn within(lane: i8x16, first: u8, last: u8) -> i8x16 {
    // Shifted so that `first` is the lowest signed byte, one comparison does for both ends.
    let shifted = lane + i8x16::splat(0x80u8.wrapping_sub(first).cast_signed());
    shifted.simd_lt(i8x16::splat((last - first + 1).wrapping_add(0x80).cast_signed()))
}

impl<'a> Sketch<'a> {
    pub(crate) fn of(text: &'a str) -> Self {
        let (bytes, mut lower) = (text.as_bytes(), Vec::with_capacity(text.len() + 64));
        let (mut long_runs, mut numeric) = (Vec::<Range<usize>>::new(), Vec::new());
        let (mut high, mut last_solid, mut last_digits) = (i8x16::splat(0), 0, 0u64);
        Block::each(bytes, |at, block| {
            let [a, b, c, d] = block.lower().0.map(|lane| lane.to_array().map(i8::cast_unsigned));
            lower.extend_from_slice([a, b, c, d].as_flattened());
            high = block.0.into_iter().fold(high, |high, lane| high | lane);

            let solid = block.bits(|lane| lane.simd_gt(i8x16::splat(b'"'.cast_signed())));
            let both = u128::from(solid) << 64 | u128::from(std::mem::replace(&mut last_solid, solid));
            // A bit stays where a long run ends, or goes on.
            let mut ends =
                ([1, 2, 4, 8, LONG_RUN - 16].into_iter().fold(both, |run, shift| run & run << shift) >> 64) as u64;
            while ends != 0 {
                add_run(&mut long_runs, bytes, at + ends.trailing_zeros() as usize);
                ends &= ends.wrapping_add(ends & ends.wrapping_neg());
            }

            let digits = block.within(b'0', b'9');
            if digits != 0 && digits.count_ones() + last_digits.count_ones() >= MANY_DIGITS {
                add_region(&mut numeric, at.saturating_sub(96)..bytes.len().min(at + 112));
            }
            last_digits = digits;
            true
        });
        lower.truncate(text.len());
        Self { text, lower, long_runs, numeric, is_ascii: high.to_bitmask() == 0 }
    }
}

#[cold]
fn add_run(runs: &mut Vec<Range<usize>>, bytes: &[u8], within: usize) {
    if runs.last().is_none_or(|last| last.end <= within) {
        let (is_gap, (before, after)) = (|byte: &u8| byte.cast_signed() <= b'"'.cast_signed(), bytes.split_at(within));
        runs.push(
            before.iter().rposition(is_gap).map_or(0, |gap| gap + 1)
                ..within + after.iter().position(is_gap).unwrap_or(after.len()),
        );
    }
}

/// Adds a region that begins no earlier than the last, and joins the two where they meet.
pub(crate) fn add_region(regions: &mut Vec<Range<usize>>, region: Range<usize>) {
    match regions.last_mut() {
        Some(last) if region.start <= last.end => last.end = last.end.max(region.end),
        _ => regions.push(region),
    }
}
