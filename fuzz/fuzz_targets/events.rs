//! See [`stress::hostile::events`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    stress::hostile::events(input);
});
