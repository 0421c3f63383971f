//! Makes an undefined symbol an error. The C library is there for `memcpy` and its kin.

fn main() {
    println!("cargo::rustc-link-arg=-Wl,--no-undefined");
    println!("cargo::rustc-link-arg=-lc");
}
