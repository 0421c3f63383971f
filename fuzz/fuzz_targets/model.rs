//! Register accesses, commands and WQEs for the card model, from its own tests.

#![no_main]

#[path = "../../mlx4/sim/tests/pci/hostile.rs"]
mod hostile;
#[path = "../../mlx4/sim/tests/pci/rig/mod.rs"]
#[expect(unused, reason = "the model's other tests use the rest")]
mod rig;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let noise = &mut stress::Noise(input);
    hostile::run(noise.pick(&hostile::TRIALS), noise);
});
