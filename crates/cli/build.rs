//! Tells the command where cargo puts the emulator's shared library, which the command embeds.

use std::path::PathBuf;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // This is PROFILE/build/PACKAGE/out. Cargo builds dependencies in PROFILE/deps before it compiles the command.
    let out = PathBuf::from(std::env::var_os("OUT_DIR").unwrap_or_default());
    let file = out.join("../../../deps/libanabranch_emulator.so").display().to_string();
    // The path is written within a string of the assembler.
    let file = file.replace('\\', r"\\").replace('"', r#"\""#);
    println!("cargo::rustc-env=EMULATOR_FILE={file}");
}
