//! One pass over a text, 64 bytes at a time, which finds the few places that detectors must look at.

use std::{cell::OnceCell, ops::Range};

use fearless_simd::{mask8x64, prelude::*, u8x64};

use crate::secrets::Secrets;

/// The shortest stretch without spaces that can be a token of a known shape, or a phrase in Base64.
const LONG_RUN: usize = 20;
/// The shortest of the numbers, a phone number with its `+`, is this long.
const SHORTEST_NUMBER: usize = 9;

/// 64 bytes of a text. Its classes come as one bit a byte.
#[derive(Clone, Copy)]
pub(crate) struct Block<S: Simd>(u8x64<S>);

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
    pub(crate) secrets: OnceCell<Secrets>,
}

/// Runs `$body` for each block of `$text`, at offset `$at`, with the widest instructions that this processor has.
/// The last block is filled up with spaces.
macro_rules! each_block {
    ($text:expr, |$at:pat_param, $block:ident| $body:block) => {{
        let ((whole, rest), mut last) = ($text.as_chunks::<64>(), [b' '; 64]);
        last.get_mut(..rest.len()).unwrap_or_default().copy_from_slice(rest);
        fearless_simd::dispatch!(fearless_simd::Level::new(), simd => for index in 0..$text.len().div_ceil(64) {
            let ($at, $block) = (64 * index, $crate::sketch::Block::of(simd, whole.get(index).unwrap_or(&last)));
            $body
        })
    }};
}
pub(crate) use each_block;

impl<S: Simd> Block<S> {
    #[inline(always)]
    pub(crate) fn of(simd: S, bytes: &[u8; 64]) -> Self {
        Self(u8x64::load_array_ref(simd, bytes))
    }

    /// The bytes from `first` to `last`.
    #[inline(always)]
    pub(crate) fn within(self, first: u8, last: u8) -> u64 {
        self.mask(first, last).to_bitmask()
    }

    #[inline(always)]
    pub(crate) fn non_ascii(self) -> u64 {
        self.0.cast_signed().simd_lt(0).to_bitmask()
    }

    #[inline(always)]
    fn numeric(self) -> u64 {
        (self.mask(b'(', b'9') | self.0.simd_eq(b' ')).to_bitmask()
    }

    #[inline(always)]
    fn mask(self, first: u8, last: u8) -> mask8x64<S> {
        // Shifted so that `first` is the lowest signed byte, one comparison does for both ends.
        (self.0 + 0x80u8.wrapping_sub(first)).cast_signed().simd_lt((last - first + 1).wrapping_add(0x80).cast_signed())
    }
}

impl<'a> Sketch<'a> {
    pub(crate) fn of(text: &'a str) -> Self {
        let (bytes, mut lower) = (text.as_bytes(), Vec::with_capacity(text.len() + 64));
        let (mut long_runs, mut numbers, mut country_codes) = (Vec::new(), Vec::new(), Vec::new());
        let (mut high, mut last_solid, mut last_digits) = (0, 0, 0);
        each_block!(bytes, |at, block| {
            let small = Block(block.mask(b'A', b'Z').select(block.0 | 0x20, block.0));
            lower.extend_from_slice(small.0.as_array());
            high |= block.non_ascii();

            let solid = (small.mask(b'_', b'z') | small.mask(b'+', b'9')).to_bitmask();
            let long = [1, 2, 4, 8, LONG_RUN - 16]
                .into_iter()
                .fold(joined(solid, std::mem::replace(&mut last_solid, solid)), |run, shift| run & run << shift);
            add_runs(&mut long_runs, bytes, at, long, is_solid);

            let digits = block.within(b'0', b'9');
            let digits = joined(digits, std::mem::replace(&mut last_digits, digits));
            if digits >> 64 != 0 {
                let before = Block::of(block.0.simd, bytes.split_at(at).0.last_chunk().unwrap_or(&[0; 64]));
                let long = [1, 2, 4, SHORTEST_NUMBER - 8]
                    .into_iter()
                    .fold(joined(block.numeric(), before.numeric()), |run, shift| run & run << shift);
                add_runs(&mut numbers, bytes, at, long & digits, is_numeric);
                let capitals = joined(block.within(b'A', b'Z'), before.within(b'A', b'Z'));
                each_bit(((digits & digits << 1 & capitals << 2 & capitals << 3) >> 64) as u64, |end| {
                    country_codes.push(at + end - 3)
                });
            }
        });
        lower.truncate(text.len());
        Self { text, lower, long_runs, numbers, country_codes, is_ascii: high == 0, secrets: OnceCell::new() }
    }
}

/// The bits of this block after those of the last.
#[inline(always)]
fn joined(bits: u64, last: u64) -> u128 {
    u128::from(bits) << 64 | u128::from(last)
}

#[inline(always)]
pub(crate) fn each_bit(mut bits: u64, mut see: impl FnMut(usize)) {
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
