//! The memory that the checks take, and how their work grows. This is a program of its own, since it counts
//! what the allocator is asked for.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anabranch_ptx::{Launch, Mark, Marks, Module, Operand, Role};

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);
static CALLS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: each call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.fetch_add(1, Relaxed);
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Runs a body in which `%at` points to word `%i` · `step` of a fresh array, modulo its length, which has a word for
/// each thread. Gives the peak of memory over the array's size, and the number of allocations.
fn cost(blocks: u32, step: u32, body: &str) -> (f64, usize) {
    let words = 256 * blocks as usize;
    let text = format!(
        ".version 8.0 .target sm_80 .address_size 64 .global .u32 count; .entry k(.param .u64 y) {{ .reg .b32 %i, %r; .reg .b64 %y, %at; .reg .pred %p;
        ld.param.u64 %y, [y]; mad.lo.u32 %i, %ctaid.x, 256, %tid.x; mul.lo.u32 %r, %i, {step}; rem.u32 %r, %r, {words}; mad.wide.u32 %at, %r, 4, %y; {body} }}"
    );
    let kernel = Arc::new(Module::parse(text).unwrap()).kernel("k").unwrap();
    let mut memory = vec![0u32; words + 64];
    let (address, bytes) =
        (memory.as_mut_ptr().expose_provenance().next_multiple_of(256), 4 * words);
    let (before, calls) = (LIVE.load(Relaxed), CALLS.load(Relaxed));
    PEAK.store(before, Relaxed);
    let marks = Marks::default();
    marks.mark(address..address + bytes, Mark::UNSET);
    let launch = Launch {
        blocks: [blocks, 1, 1],
        threads: [256, 1, 1],
        arguments: &[&address.to_le_bytes()],
        operands: &[Operand {
            address,
            bytes,
            is_written: true,
            parameter: 0,
            role: Role::Argument(0),
            blocks: None,
        }],
        finds_races: true,
        marks: Some(&marks),
        ..Launch::default()
    };
    // SAFETY: nothing else uses the memory meanwhile.
    unsafe { kernel.run(&launch) }.unwrap();
    ((PEAK.load(Relaxed) - before) as f64 / bytes as f64, CALLS.load(Relaxed) - calls)
}

#[test]
fn the_checks_take_at_most_eight_times_the_memory_and_grow_with_the_threads() {
    let ticket = "st.u32 [%at], %i; membar.gl; bar.sync 0; setp.eq.u32 %p, %tid.x, 0; @%p atom.add.u32 %r, [count], 1; @%p st.u32 [%at], %r;";
    for (step, body, most) in [
        (1, "st.u32 [%at], %i;", 2.0),
        (33, "st.u32 [%at], %i; ld.u32 %r, [%at]; add.u32 %r, %r, 1; st.u32 [%at], %r;", 8.0),
        (1, "st.u16 [%at], 1; st.u16 [%at+2], 1;", 8.0),
        (0, "ld.u32 %r, [%at]; mad.wide.u32 %at, %i, 4, %y; ld.u32 %r, [%at];", 8.0),
        (1, ticket, 8.0),
    ] {
        let ((_, few), (memory, many)) = (cost(400, step, body), cost(4000, step, body));
        println!("{memory:.2} times the memory, and {few} and {many} allocations: {body}");
        assert!(memory <= most && many <= 13 * few);
    }
}
