//! How many tokens a model would make of a text, from one pass over its bytes.

use crate::sketch::each_block;

/// Weights are in hundredths of a token.
const SCALE: u64 = 100;

pub fn estimate(text: &[u8]) -> u64 {
    let mut total = 0;
    weigh(text, |_, weight| (total += weight, true).1);
    total.div_ceil(SCALE)
}

/// On the high side, for budgets: some providers' tokenizers make a third more than the one that the weights fit.
pub fn high(estimate: u64) -> u64 {
    (estimate * 4).div_ceil(3)
}

/// [`high`], with room for the tokenizers that give each digit a token, and a Chinese character up to two.
pub fn ceiling(text: &[u8]) -> u64 {
    let mut more = 0;
    each_block!(text, |_, block| {
        more += u64::from(50 * block.within(b'0', b'9').count_ones() + 30 * block.non_ascii().count_ones());
    });
    high(estimate(text)) + more / SCALE
}

/// About as much from the start of `text` as makes `tokens`, in whole characters.
pub fn head(text: &str, tokens: u64) -> &str {
    let (mut left, mut end) = (tokens.saturating_mul(SCALE), text.len());
    weigh(text.as_bytes(), |at, weight| {
        let fits = weight <= left;
        if fits {
            left -= weight
        } else {
            end = at + (left * 64.min(text.len() - at) as u64 / weight) as usize
        }
        fits
    });
    crate::head(text, end)
}

/// Gives `add` the offset and the weight of each block, until it returns false.
fn weigh(text: &[u8], mut add: impl FnMut(usize, u64) -> bool) {
    let mut last = [0u64; 4];
    each_block!(text, |at, block| {
        let (small, capital, digit) = (block.within(b'a', b'z'), block.within(b'A', b'Z'), block.within(b'0', b'9'));
        let (letter, wide) = (small | capital, block.non_ascii());
        let mark = block.within(b'!', b'~') & !letter & !digit;
        let now = [letter, digit, mark, small];
        let [after_letter, after_digit, after_mark, after_small] = std::array::from_fn(|class| {
            now.get(class).zip(last.get(class)).map_or(0, |(now, last)| now << 1 | last >> 63)
        });
        last = now;
        let count = |bits: u64| u64::from(bits.count_ones());
        // Each word, number and run of marks costs most of a token. So does each hump of a name, or of Base64.
        let begins = letter & !after_letter | digit & !after_digit | mark & !after_mark | capital & after_small;
        let weight = 82 * count(begins) + 23 * count(digit | wide | capital) + 4 * 64.min(text.len() - at) as u64;
        if !add(at, weight) {
            break;
        }
    });
}
