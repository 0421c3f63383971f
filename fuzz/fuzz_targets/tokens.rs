//! See [`stress::hostile::tokens`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    stress::hostile::tokens(input);
});
