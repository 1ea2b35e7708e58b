//! Gives the shared library the name under which it is installed.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        // This number changes only with a break of the binary interface. The library's threads and exit
        // handlers outlive a `dlclose`, so it is never unloaded.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libanabranch.so.0,-z,nodelete");
    }
}
