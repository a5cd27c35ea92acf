//! How many tokens a model would make of a text, from one pass over its bytes.

pub fn estimate(text: &[u8]) -> u64 {
    (text.len() as u64).div_ceil(4)
}
