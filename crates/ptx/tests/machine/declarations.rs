//! What is known of a kernel without running it.

use anabranch_ptx::Module;

use crate::common::module;

#[track_caller]
fn written(body: &str) -> Vec<usize> {
    let module = Module::parse(module(".global .texref image;", body)).unwrap();
    module.written_parameters("k").into_iter().map(|(parameter, _)| parameter).collect()
}

#[test]
fn a_parameter_is_written_only_if_that_is_certain() {
    for certain in [
        "st.u32 [%xi], 1;",
        "cvta.to.global.u64 %d0, %x; atom.global.add.u32 %r0, [%d0+8], 1;",
        "ld.u64 %d1, [%y]; mov.u64 %d0, %x; next: st.u32 [%d0], 0; add.u64 %d0, %d0, %d1; bra next;",
        "mov.u64 %d0, %y; ld.u32 %r0, [%d0]; and.b64 %d0, %xi, -16; st.u32 [%d0], %r0;",
        ".reg .b128 q; wgmma.fence.sync.aligned; tex.2d.v4.f32.f32 {%r0, %r1, %r2, %r3}, [image, {%r4, %r5}]; ld.b128 q, [%y]; st.u32 [%x], %r0;",
    ] {
        assert_eq!(written(certain), [0], "{certain}");
    }
    for doubtful in [
        "ld.u32 %r0, [%xi];",
        "selp.b64 %d0, %xi, %yi, %p0; st.u32 [%d0], 1;",
        "mov.u64 %d0, %x; @%p0 mov.u64 %d0, %y; st.u32 [%d0], 1;",
        "ld.u64 %d0, [%x]; and.b64 %d1, %x, 15; add.u64 %d0, %d0, %d1; st.u32 [%d0], 1;",
        "mapa.u64 %x, %x, 1; st.u32 [%x], 1;",
        "ret; st.u32 [%x], 1;",
    ] {
        assert_eq!(written(doubtful), [], "{doubtful}");
    }
    assert_eq!(written("sub.u64 %d0, %y, %x; add.u64 %d0, %xi, %d0; st.u32 [%d0], 1;"), [1]);
    let both = Module::parse(module("", "st.u32 [%yi], 1;\nred.add.u32 [%x], 1;")).unwrap();
    assert_eq!(both.written_parameters("k"), [(1, "PTX line 7".into()), (0, "PTX line 8".into())]);
}

#[test]
fn only_the_loads_after_a_wait_for_the_grid_before_become_coherent() {
    let rewritten = |body: &str| Module::parse(module("", body)).unwrap().with_coherent_loads("k");
    let body = "ld.global.nc.u32 %r0, [%x]; griddepcontrol.wait; @%p0 ld.global.nc.v2.u32{%r1, %r2}, [%x];";
    assert_eq!(rewritten(body), Some(module("", &body.replace(".nc.v2.u32", ".v2.u32   "))));
    assert_eq!(rewritten("ld.global.nc.u32 %r0, [%x]; griddepcontrol.wait;"), None);
    assert!(
        rewritten("again: ld.global.nc.u32 %r0, [%x]; griddepcontrol.wait; @%p0 bra again;")
            .is_some()
    );
}
