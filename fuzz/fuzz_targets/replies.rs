//! See [`stress::hostile::replies`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    stress::hostile::replies(input);
});
