//! Has the linker embed the emulator's shared library in the command, as data.
//!
//! `include_bytes!` would need the file under `cargo check`, which does not build it. An `.incbin` in Rust's own
//! assembly would go stale, since incremental compilation does not know that it reads a file.

use std::env::var;
use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    if var("CARGO_CFG_TARGET_OS")? != "linux" || var("CARGO_FEATURE_EMULATOR").is_err() {
        return Ok(());
    }
    // This is PROFILE/build/PACKAGE/out. Cargo builds dependencies in PROFILE/deps before it links the command.
    let out = var("OUT_DIR")?;
    let quoted = out.replace('\\', r"\\").replace('"', r#"\""#);
    let assembly = format!(
        r#"
        .section .rodata.anabranch_emulator, "a"
        .globl anabranch_emulator_file; .hidden anabranch_emulator_file; .balign 8
        anabranch_emulator_file: .quad 3f - 2f
        2: .incbin "{quoted}/../../../deps/libanabranch_emulator.so"
        3: .section .note.GNU-stack, "", %progbits
        "#
    );
    std::fs::write(format!("{out}/emulator.s"), assembly)?;
    println!("cargo::rustc-link-arg-bins={out}/emulator.s");
    Ok(())
}
