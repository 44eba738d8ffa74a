//! Builds the library that PostgreSQL preloads, which the binary carries.
//!
//! Cargo cannot do that: one crate cannot depend on another's shared object, and the workspace
//! links statically.

use std::env;
use std::path::Path;
use std::process::Command;

/// Only so that `cargo fmt` finds it.
#[cfg(false)]
#[path = "preload/lib.rs"]
mod preload;

fn main() {
    println!("cargo::rerun-if-changed=preload");
    println!("cargo::rerun-if-env-changed=CLIPPY_ARGS");
    let given = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
    let needed = |name: &str| given(name).unwrap_or_else(|| panic!("cargo has not set {name}"));

    // Under `cargo clippy` the wrapper is clippy, which so lints the library too.
    let mut programs = given("RUSTC_WORKSPACE_WRAPPER").into_iter().chain([needed("RUSTC")]);
    let mut rustc = Command::new(programs.next().expect("there is a compiler"));
    rustc.args(programs).args(["preload/lib.rs", "--edition=2024", "--crate-type=cdylib"]);
    rustc.args(["--crate-name=holdfast_preload", "--target", &needed("TARGET")]);
    rustc.args(["-Copt-level=s", "-Clto", "-Cpanic=abort", "-Cstrip=symbols"]);
    // It names no C library, and takes what it needs from the one that the server has loaded.
    rustc.args(["-Ctarget-feature=-crt-static", "-Clink-arg=-nostdlib"]);
    rustc.args(given("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc.arg("-o").arg(Path::new(&needed("OUT_DIR")).join("preload.so"));
    assert!(rustc.status().expect("cannot run rustc").success(), "cannot build preload/lib.rs");
}
