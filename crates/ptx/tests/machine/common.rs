//! A harness for kernels that read an array `x` and write an array `y`.

use std::sync::{Arc, Mutex};

use anabranch_ptx::{Fault, Heap, Kernel, Launch, LoadError, Mark, Marks, Module, Operand, Role};

pub const HEADING: &str = ".version 8.0\n.target sm_90\n.address_size 64\n";

/// A module whose kernel `k` has this body, on line 7. There `%x` and `%y` point to the arrays, `%t` is
/// the thread's number in its block and `%i` in the grid, and `%xi` and `%yi` point to its own words.
pub fn module(declarations: &str, body: &str) -> String {
    format!(
        "{HEADING}{declarations}
        .visible .entry k(.param .u64 x, .param .u64 y) {{ .reg .pred %p<4>; .reg .b16 %h<8>; .reg .b32 %r<8>, %t, %i; .reg .b64 %d<8>, %x, %y, %xi, %yi;
        ld.param.u64 %x, [x]; ld.param.u64 %y, [y]; mov.u32 %t, %tid.x; mad.lo.u32 %i, %ctaid.x, %ntid.x, %t; mad.wide.u32 %xi, %i, 4, %x; mad.wide.u32 %yi, %i, 4, %y;
        {body}
        }}"
    )
}

pub fn load(text: &str) -> Result<Kernel, LoadError> {
    Arc::new(Module::parse(text.into())?).kernel("k")
}

pub struct Setup {
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: usize,
    pub shuffle: Option<u64>,
    pub x: Vec<u32>,
    pub y_len: usize,
    pub limit: u64,
    /// Whether races are found, and unset values followed.
    pub checks: bool,
    pub is_cooperative: bool,
    /// The words of `x` that count as never set.
    pub unset: std::ops::Range<usize>,
}

#[derive(Debug)]
pub struct Outcome {
    pub y: Vec<u32>,
    pub printed: String,
    pub executed: u64,
    /// For each word of `y`, the mark of its first byte that is not set, and the origin of the first computed one.
    pub marks: Vec<Mark>,
    pub origin: Option<String>,
}

/// What surrounds the arrays.
const GUARD: u32 = 0xdead_beef;

impl Setup {
    /// `x` counts from 0, and both arrays have a word for each thread.
    pub fn new(blocks: u32, threads: u32) -> Self {
        let (x, y_len) = ((0..blocks * threads).collect(), (blocks * threads) as usize);
        Self {
            blocks,
            threads,
            shared_bytes: 0,
            shuffle: None,
            x,
            y_len,
            limit: 1 << 28,
            checks: true,
            is_cooperative: false,
            unset: 0..0,
        }
    }

    #[track_caller]
    pub fn run(&self, declarations: &str, body: &str) -> Result<Outcome, Box<Fault>> {
        self.launch(
            &load(&module(declarations, body)).unwrap_or_else(|error| panic!("{body}: {error}")),
        )
    }

    /// `y` starts as zeros, directly after `x`. Whatever the kernel does, nothing but `y` may change.
    pub fn launch(&self, kernel: &Kernel) -> Result<Outcome, Box<Fault>> {
        let mut memory = vec![GUARD; self.x.len() + self.y_len + 256];
        let start = 64 + memory.as_ptr().align_offset(256);
        let (middle, end) = (start + self.x.len(), start + self.x.len() + self.y_len);
        memory[start..middle].copy_from_slice(&self.x);
        memory[middle..end].fill(0);
        let before = memory.clone();
        let base = memory.as_mut_ptr().expose_provenance();
        let operands = [(0, start..middle), (1, middle..end)].map(|(parameter, words)| Operand {
            blocks: None,
            address: base + 4 * words.start,
            bytes: 4 * words.len(),
            is_written: parameter == 1,
            parameter,
            role: Role::Argument(parameter),
        });
        let (printed, [x, y]) =
            (Mutex::new(String::new()), operands.map(|one| one.address.to_le_bytes()));
        let (marks, heap) = (Marks::default(), Heap::new(1 << 16));
        let word = |word: usize| base + 4 * word;
        marks.mark(word(start + self.unset.start)..word(start + self.unset.end), Mark::UNSET);
        let launch = Launch {
            finds_races: self.checks,
            marks: self.checks.then_some(&marks),
            heap: Some(&heap),
            is_cooperative: self.is_cooperative,
            blocks: [self.blocks, 1, 1],
            threads: [self.threads, 1, 1],
            shared_bytes: self.shared_bytes,
            arguments: &[&x, &y],
            operands: &operands,
            shuffle: self.shuffle,
            print: Some(&|text| printed.lock().unwrap().push_str(text)),
            instruction_limit: Some(self.limit),
            ..Launch::default()
        };
        // SAFETY: the operands are disjoint parts of `memory`, which nothing else uses meanwhile.
        let executed = unsafe { kernel.run(&launch) };
        assert!(memory[..middle] == before[..middle] && memory[end..] == before[end..]);
        let mark =
            |at| marks.first_unset(word(at)..word(at + 1), false).map_or(Mark::SET, |one| one.1);
        Ok(Outcome {
            marks: (middle..end).map(mark).collect(),
            origin: marks.first_unset(word(middle)..word(end), true).map(|one| marks.origin(one.1)),
            executed: executed?.thread_instructions,
            y: memory[middle..end].to_vec(),
            printed: printed.into_inner().unwrap(),
        })
    }
}

/// What each of so many threads leaves in `%r0`. That must not depend on the order of the warps.
#[track_caller]
pub fn results(threads: u32, declarations: &str, body: &str) -> Vec<u32> {
    let body = format!("{body} st.global.u32 [%yi], %r0;");
    let run =
        |shuffle| Setup { shuffle, ..Setup::new(1, threads) }.run(declarations, &body).unwrap().y;
    let in_order = run(None);
    assert_eq!(run(Some(1)), in_order, "{body}");
    in_order
}

pub fn each(threads: u32, value: impl Fn(u32) -> u32) -> Vec<u32> {
    (0..threads).map(value).collect()
}
