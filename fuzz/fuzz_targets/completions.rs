//! See [`stress::hostile::completions`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    stress::hostile::completions(input);
});
