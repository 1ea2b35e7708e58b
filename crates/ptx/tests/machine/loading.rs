//! What is refused at load, and the limits.

use anabranch_ptx::LoadError;

use crate::common::{HEADING, Setup, load, module, results};
use crate::control::COLLATZ;

#[track_caller]
fn refused(text: &str, reason: &str) -> LoadError {
    let Err(error) = load(text) else { panic!("no error, where one was to say {reason:?}") };
    assert!(error.to_string().contains(reason), "{reason:?} is not in: {error}");
    error
}

#[test]
fn what_the_machine_lacks_is_refused_by_instruction_and_line() {
    for (body, named) in [
        ("wgmma.fence.sync.aligned;", "`wgmma.fence.sync.aligned`, for Hopper's warpgroups"),
        (
            "tex.2d.v4.f32.f32 {%r0, %r1, %r2, %r3}, [image, {%r4, %r5}];",
            "`tex.2d.v4.f32.f32`, for textures",
        ),
        ("cp.async.bulk.commit_group;", "for Hopper's tensor memory accelerator"),
        ("barrier.cluster.arrive;", "`barrier.cluster.arrive`, for thread block clusters"),
        ("ld.shared::cluster.u32 %r0, [%r1];", "for thread block clusters"),
        ("mov.u32 %r0, %cluster_ctarank;", "%cluster_ctarank, for thread block clusters"),
        ("call (%d0), cudaGetParameterBufferV2, (%d1);", "a launch from the device"),
        ("call _Z5otherv;", "the external function other"),
    ] {
        let text = module(
            ".global .texref image; .extern .func (.param .b64 p) cudaGetParameterBufferV2(.param .b64 n); .extern .func _Z5otherv();",
            body,
        );
        let error = refused(&text, named);
        assert!(matches!(error, LoadError::Unsupported { place, .. } if place == "PTX line 7"));
    }
    refused(
        &format!("{HEADING}.entry k() .reqnctapercluster 2, 1, 1 {{ }}"),
        "PTX line 4: `.reqnctapercluster`",
    );
    // The other kernels of such a module still load.
    load(&module(".entry other() .explicitcluster { wgmma.fence.sync.aligned; }", "")).unwrap();
}

#[test]
fn malformed_text_is_refused_with_its_line() {
    for (body, reason) in [
        ("add.u32 %r0, %r1;", "in `add.u32`, it cannot have 2 operands"),
        ("add.u32 %r0, %d1, 1;", "%d1 has 64 bits, but the instruction needs 32"),
        ("add.u32 %r8, 1, 1;", "%r8 is not declared"),
        ("bra nowhere;", "the label nowhere is not defined"),
        ("ld.param.u64 %d0, [x+4];", "x has only 8 bytes"),
        ("mov.u32 %r0, 1 / 0;", "`/` cannot take 0"),
        ("mov.u32 %r0 1;", "expected `,` or `;`, but found `1`"),
    ] {
        let error = refused(&module("", body), reason);
        assert!(matches!(error, LoadError::Malformed { place, .. } if place == "PTX line 7"));
    }
    refused("__global__ void k() {}", "expected `.version`");
    assert_eq!(refused(HEADING, "no kernel named k"), LoadError::NoSuchKernel("k".into()));
}

#[test]
fn line_ends_spacing_comments_and_a_byte_order_mark_change_nothing() {
    let clean = module("// a comment", &format!("{COLLATZ} st.u32 [%yi], %r0;"));
    let run = |text: &str| Setup::new(1, 8).launch(&load(text).unwrap()).unwrap().y;
    for text in [
        format!("\u{feff}{}\0", clean.replace('\n', "\r\n")),
        clean.replace('\n', "\r"),
        clean.replace(", ", ",").replace(' ', "\t/* é */ "),
    ] {
        assert_eq!(run(&text), run(&clean));
        refused(&text.replace("mad.wide", "nonsense"), "PTX line 6");
    }
}

#[test]
fn past_a_limit_a_module_is_refused() {
    let body = |body: &str, limit| refused(&module("", body), limit);
    body(&("{".repeat(100_000) + &"}".repeat(100_000)), "the nesting of braces is 64");
    body(&format!("mov.u32 %r0, {}1;", "(".repeat(100_000)), "the nesting of an expression is 64");
    body(&format!("mov.u32 %r0, {}1;", "-".repeat(100_000)), "the nesting of an expression is 64");
    body(&format!("mov.b32 %r0, {{{}}};", "1,".repeat(100_000)), "the items of a list is 4096");
    body(".shared .b8 big[300000];", "the bytes of shared memory");
    body(".local .b8 big[600000];", "the bytes of a thread's stack");
    body(
        &((0..70_000).fold(".reg .b32 v<4000000000>; again:".to_owned(), |code, n| {
            code + &format!("not.b32 v{n}, v{n};")
        }) + "bra again;"),
        "a thread's registers",
    );
    refused(&module(".global .b64 big[0x7fffffffffffffff];", ""), "the bytes of a variable");
    refused(
        &module(".global .b8 a[1000000000], b[1000000000];", ""),
        "the bytes of a module's variables",
    );
    refused(
        &module(&format!(".global .b8 deep[1] = {};", "{".repeat(100_000)), ""),
        "expected a number",
    );
    refused(
        &format!("{HEADING}.entry k(.param .b8 big[40000]) {{ }}"),
        "the bytes of a kernel's parameters",
    );
}

#[test]
fn a_kernel_of_300_000_instructions_and_as_many_registers_runs() {
    let steps: String = (0..300_000).map(|n| format!("add.u32 v{}, v{n}, 1;", n + 1)).collect();
    let body = format!(".reg .b32 v<300001>; mov.u32 v0, %t; {steps} mov.u32 %r0, v300000;");
    assert_eq!(results(2, "", &body), [300_000, 300_001]);
}

#[test]
fn a_block_that_a_gpu_would_refuse_is_refused() {
    let kernel = |directive| {
        load(&format!("{HEADING}.entry k() {directive} {{ .shared .b8 cells[1024]; }}")).unwrap()
    };
    assert_eq!(kernel(".maxntid 16, 4").check_block([8, 8, 1], 226 << 10), Ok(()));
    assert!(
        kernel(".maxntid 16, 4")
            .check_block([65, 1, 1], 0)
            .unwrap_err()
            .contains("1 to 64 threads")
    );
    assert!(
        kernel(".reqntid 16, 4").check_block([64, 1, 1], 0).unwrap_err().contains("[16, 4, 1]")
    );
    assert!(kernel("").check_block([1; 3], (226 << 10) + 1).unwrap_err().contains("shared memory"));
}
