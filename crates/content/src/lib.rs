//! Reading and cleaning what passes through. No I/O.

pub mod json;
mod mask;
pub mod tokens;

pub use mask::{MASK, Masker, find_secrets, is_secret_name};

/// As many whole characters from the start of `text` as fit in `bytes`.
pub fn head(text: &str, bytes: usize) -> &str {
    text.get(..text.floor_char_boundary(bytes)).unwrap_or_default()
}
