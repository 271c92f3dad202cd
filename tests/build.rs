//! Exists only for the build dependency that `Cargo.toml` explains.

use bindgen as _;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
}
