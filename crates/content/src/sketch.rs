//! One pass over a text, 64 bytes at a time, which finds the few places that detectors must look at.

use std::{cell::OnceCell, ops::Range};

use wide::i8x16;

/// The shortest stretch without spaces that can be a token of a known shape, or a phrase in Base64.
const LONG_RUN: usize = 20;
/// The shortest of the numbers, a phone number with its `+`, is this long.
const SHORTEST_NUMBER: usize = 9;

/// 64 bytes of a text. Its classes come as one bit a byte.
#[derive(Clone, Copy)]
pub(crate) struct Block([i8x16; 4]);

pub(crate) struct Sketch<'a> {
    pub(crate) text: &'a str,
    /// The same bytes, with ASCII letters in lower case.
    pub(crate) lower: Vec<u8>,
    /// Of the characters of Base64, and dots.
    pub(crate) long_runs: Vec<Range<usize>>,
    /// Of digits and what stands between those of a number.
    pub(crate) numbers: Vec<Range<usize>>,
    /// Where two capitals stand before two digits.
    pub(crate) country_codes: Vec<usize>,
    pub(crate) is_ascii: bool,
    /// Once they have been looked for.
    pub(crate) secrets: OnceCell<Vec<Range<usize>>>,
}

impl Block {
    #[inline(always)]
    fn of(bytes: &[u8; 64]) -> Self {
        Self(bytemuck::cast(*bytes))
    }

    /// Gives `see` each block with its offset, until it returns false. The last is filled up with spaces.
    #[inline(always)]
    pub(crate) fn each(text: &[u8], mut see: impl FnMut(usize, Self) -> bool) {
        let ((whole, rest), mut last) = (text.as_chunks::<64>(), [b' '; 64]);
        last.get_mut(..rest.len()).unwrap_or_default().copy_from_slice(rest);
        for index in 0..text.len().div_ceil(64) {
            if !see(64 * index, Self::of(whole.get(index).unwrap_or(&last))) {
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
        let (mut long_runs, mut numbers, mut country_codes) = (Vec::new(), Vec::new(), Vec::new());
        let (mut high, mut last_solid, mut last_digits) = (i8x16::splat(0), 0, 0);
        Block::each(bytes, |at, block| {
            let [a, b, c, d] = block.0;
            let lowered = |lane| lane | (within(lane, b'A', b'Z') & i8x16::splat(0x20));
            let small = Block([lowered(a), lowered(b), lowered(c), lowered(d)]);
            lower.extend_from_slice(bytemuck::bytes_of(&small.0));
            high |= a | b | c | d;

            let solid = small.bits(|lane| within(lane, b'_', b'z') | within(lane, b'+', b'9'));
            let long = [1, 2, 4, 8, LONG_RUN - 16]
                .into_iter()
                .fold(joined(solid, std::mem::replace(&mut last_solid, solid)), |run, shift| run & run << shift);
            add_runs(&mut long_runs, bytes, at, long, is_solid);

            let digits = block.within(b'0', b'9');
            let digits = joined(digits, std::mem::replace(&mut last_digits, digits));
            if digits >> 64 != 0 {
                let before = bytes.split_at(at).0.last_chunk().map_or(Block::of(&[0; 64]), Block::of);
                let numeric = |lane: i8x16| within(lane, b'(', b'9') | lane.simd_eq(i8x16::splat(b' '.cast_signed()));
                let long = [1, 2, 4, SHORTEST_NUMBER - 8]
                    .into_iter()
                    .fold(joined(block.bits(numeric), before.bits(numeric)), |run, shift| run & run << shift);
                add_runs(&mut numbers, bytes, at, long & digits, is_numeric);
                let capitals = joined(block.within(b'A', b'Z'), before.within(b'A', b'Z'));
                each_bit(((digits & digits << 1 & capitals << 2 & capitals << 3) >> 64) as u64, |end| {
                    country_codes.push(at + end - 3)
                });
            }
            true
        });
        lower.truncate(text.len());
        Self {
            text,
            lower,
            long_runs,
            numbers,
            country_codes,
            is_ascii: high.to_bitmask() == 0,
            secrets: OnceCell::new(),
        }
    }
}

/// The bits of this block after those of the last.
#[inline(always)]
fn joined(bits: u64, last: u64) -> u128 {
    u128::from(bits) << 64 | u128::from(last)
}

#[inline(always)]
fn each_bit(mut bits: u64, mut see: impl FnMut(usize)) {
    while bits != 0 {
        see(bits.trailing_zeros() as usize);
        bits &= bits - 1;
    }
}

fn is_solid(byte: u8) -> bool {
    byte.is_ascii_alphabetic() || matches!(byte, b'+'..=b'9' | b'_' | b'`')
}

fn is_numeric(byte: u8) -> bool {
    matches!(byte, b'('..=b'9' | b' ')
}

/// Adds the whole run around each of the upper half of `bits`, which is the block at `offset`.
#[inline(always)]
fn add_runs(runs: &mut Vec<Range<usize>>, bytes: &[u8], offset: usize, bits: u128, belongs: impl Fn(u8) -> bool) {
    let bits = (bits >> 64) as u64;
    each_bit(bits & !(bits << 1), |bit| {
        let within = offset + bit;
        if runs.last().is_none_or(|last| last.end <= within) {
            let (before, after) = bytes.split_at(within);
            let start = before.iter().rposition(|&byte| !belongs(byte)).map_or(0, |gap| gap + 1);
            runs.push(start..within + after.iter().position(|&byte| !belongs(byte)).unwrap_or(after.len()));
        }
    });
}

/// Adds a region that begins no earlier than the last, and joins the two where they meet.
pub(crate) fn add_region(regions: &mut Vec<Range<usize>>, region: Range<usize>) {
    match regions.last_mut() {
        Some(last) if region.start <= last.end => last.end = last.end.max(region.end),
        _ => regions.push(region),
    }
}
