//! The target for cargo-fuzz. `PARSER` names one of the library's parsers.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let wanted = std::env::var("PARSER").unwrap_or_default();
    let Some((_, check, sample)) = pawlgate_fuzz::PARSERS.iter().find(|(name, ..)| *name == wanted) else {
        eprintln!("set PARSER to one of {:?}", pawlgate_fuzz::PARSERS.map(|(name, ..)| name));
        std::process::exit(2);
    };
    check(if input.is_empty() { sample.as_bytes() } else { input });
});
