//! See [`stress::hostile::firmware`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    stress::hostile::firmware(input);
});
