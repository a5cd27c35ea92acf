mod decisions;
mod diagnostics;
mod documents;
