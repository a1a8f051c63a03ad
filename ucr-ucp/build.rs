//! Gives the library UCX's soname, and builds empty stand-ins for the other names that clients load.
//!
//! A file has one soname, and the loader does not search for a name that a loaded file has. Every
//! symbol lives in the library, on which each stand-in depends so that `dlsym` finds them.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

const EMPTY: &str = "#![no_std] #[panic_handler] fn f(_: &core::panic::PanicInfo) -> ! { loop {} }";
const LIBRARY: &str = "libucp.so.0";

/// The names that programs are linked with.
const LINKED: [&str; 4] = ["libucs.so.0", "libuct.so.0", "libucm.so.0", "libucc.so.1"];

/// The names that RAPIDS' wheels open. The first of `LINKED` brings them in.
const OPENED: [&str; 4] = ["libucp.so", "libucs.so", "libuct.so", "libucs_signal.so"];

fn build_empty(out: &Path, soname: &str, needed: &[&str]) {
    let variable = |name| env::var_os(name).expect("cargo sets it");
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args(["--crate-type=cdylib", "-O", "-Cpanic=abort", "-Cstrip=symbols", "-L."]);
    rustc.arg(format!("-Clink-arg=-Wl,-soname,{soname},--no-as-needed"));
    // Only the old kind of search path outranks an `LD_LIBRARY_PATH` that leads to UCX.
    rustc.arg("-Clink-arg=-Wl,-rpath,$ORIGIN,--disable-new-dtags");
    rustc.args(needed.iter().map(|name| format!("-Clink-arg=-l:{name}")));
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc.arg("--target").arg(variable("TARGET")).args(["-o", soname, "empty.rs"]).current_dir(out);
    assert!(rustc.status().is_ok_and(|status| status.success()), "{rustc:?} failed");
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{LIBRARY}");
    println!("cargo::rustc-env=LINKED_STAND_INS={}", LINKED.join(" "));
    println!("cargo::rustc-env=OPENED_STAND_INS={}", OPENED.join(" "));

    // Without a linker for the target only `cargo check` can succeed, and it needs no stand-ins.
    let linker_is_chosen = env::var_os("RUSTC_LINKER").is_some();
    if env::var_os("TARGET") != env::var_os("HOST") && !linker_is_chosen {
        println!("cargo::warning=no linker is set for the target, so ucr-run gets no stand-ins");
        return;
    }

    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    std::fs::write(out.join("empty.rs"), EMPTY).expect("OUT_DIR is writable");
    // The library is not built yet, so an empty one lends its name to the linker.
    build_empty(&out, LIBRARY, &[]);
    for soname in OPENED.iter().chain(&LINKED[1..]) {
        build_empty(&out, soname, &[LIBRARY]);
    }
    build_empty(&out, LINKED[0], &[&[LIBRARY][..], &OPENED].concat());
    std::fs::remove_file(out.join(LIBRARY)).expect("it has just been built");
}
