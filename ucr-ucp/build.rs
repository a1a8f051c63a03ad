//! Gives the library UCX's soname, and builds empty stand-ins for UCX's other three.
//!
//! Clients name all four, and a file has one soname. Every symbol lives in the first.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const EMPTY: &str = "#![no_std] #[panic_handler] fn f(_: &core::panic::PanicInfo) -> ! { loop {} }";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libucp.so.0");

    let variable = |name| env::var_os(name).expect("cargo sets it");
    let out = PathBuf::from(variable("OUT_DIR"));
    let source = out.join("empty.rs");
    std::fs::write(&source, EMPTY).expect("OUT_DIR is writable");
    for soname in ["libucs.so.0", "libuct.so.0", "libucm.so.0"] {
        let mut rustc = Command::new(variable("RUSTC"));
        rustc.args(["--crate-type=cdylib", "-O", "-Cpanic=abort", "-Cstrip=symbols"]);
        rustc.arg(format!("-Clink-arg=-Wl,-soname,{soname}"));
        rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
        rustc.arg("--target").arg(variable("TARGET")).arg("-o").arg(out.join(soname)).arg(&source);
        assert!(rustc.status().is_ok_and(|status| status.success()), "{rustc:?} failed");
    }
}
