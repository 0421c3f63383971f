//! See [`stress::hostile::commands`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    stress::hostile::commands(input);
});
