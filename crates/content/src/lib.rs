//! Reading and cleaning what passes through. No I/O.

pub mod json;
mod mask;

pub use mask::{MASK, Masker, is_secret_name};
