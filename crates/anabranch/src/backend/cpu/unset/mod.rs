//! Follows unset values through the device's own operations. The PTX machine does so through kernels.
//!
//! Each byte of the device's pool has a [`Mark`]: it is set, unset, or computed from an unset value. Copies
//! keep marks as they are. A built-in or a library call gives a computed mark to exactly those results that
//! depend on an input which is not set. Whatever the device cannot look into, such as a Rust body, leaves its
//! results set. A mistake may be missed that way, but none is ever made up.
//!
//! The host may be given unset bytes, since their values are merely unspecified. A computed byte that
//! reaches it fails the device. Memory outside the pool keeps no marks, because the host can write it unseen.

mod attention;
mod builtin;
mod conv;
mod product;
#[cfg(test)]
mod tests;

use std::fmt::Display;
use std::ops::Range;

use anabranch_ptx::{Mark, Marks};

use super::Cpu;
use super::pages::HostPages;
use crate::backend::library::{OUT, PlanArguments};
use crate::backend::{ArgumentList, Extent, Problem, Unmarked, Work};
use crate::base::error::{Cause, ErrorKind, KernelMistake, Outcome};
use crate::base::memory::Space;

/// One device's marks. A caller has the same right to each range as the operation that it follows.
#[derive(Clone, Copy)]
pub(super) struct Tracker<'a> {
    pub marks: &'a Marks,
    pages: &'a HostPages,
    /// Whether the device has any PTX to run. Until then it only notes which bytes have been written.
    is_checking: bool,
}

impl Cpu {
    /// `None` if the device does not follow unset values.
    pub(super) fn tracker(&self) -> Option<Tracker<'_>> {
        let marks = self.pages.marks.as_ref()?;
        Some(Tracker { marks, pages: &self.pages, is_checking: self.machine.is_in_use() })
    }

    pub(super) fn mark_new(&self, arrays: &[Unmarked]) {
        if let Some(marks) = &self.pages.marks {
            arrays.iter().for_each(|array| array.memory.mark_to(array.end, marks));
        }
    }
}

/// One end of a copy.
#[derive(Clone, Copy)]
pub(super) struct End<'a> {
    pub address: usize,
    /// The CPU device that the memory belongs to, or `None` for a GPU's.
    pub owner: Option<&'a Cpu>,
}

/// Follows a copy, whose source starts `offset` bytes into its array.
pub(super) fn follow_copy(from: End, to: End, bytes: usize, offset: usize) -> Outcome {
    let [source, target] = [from, to].map(|end| end.owner.and_then(Cpu::tracker));
    let read = from.address..from.address + bytes;
    target.inspect(|target| target.set(to.address..to.address + bytes));
    let Some(source) = source.filter(|source| source.has_unset(read.clone())) else {
        return Ok(());
    };
    let space = to.owner.map_or(Some(Space::Pinned), |owner| owner.pages.space_of(to.address));
    match (space, target) {
        (Some(Space::Pinned), _) => {
            source.refuse_computed(read, from.address - offset, None, "an array that is copied")
        }
        (Some(Space::Device), Some(target)) => {
            source.marks.for_each_unset(read, |run, mut mark| {
                // Each device numbers its own origins.
                if mark.is_computed() && !std::ptr::eq(source.marks, target.marks) {
                    let origin = source.marks.origin(mark);
                    mark = target.marks.computed(&origin, || origin.clone());
                }
                let start = run.start - from.address + to.address;
                target.marks.mark(start..start + run.len(), mark);
            });
            Ok(())
        }
        _ => Ok(()),
    }
}

impl Tracker<'_> {
    pub fn set(&self, range: Range<usize>) {
        self.marks.mark(range, Mark::SET);
    }

    fn has_unset(&self, range: Range<usize>) -> bool {
        self.marks.first_unset(range, false).is_some()
    }

    /// Marks all that a launch may write as set.
    pub fn set_written(&self, arguments: &ArgumentList, at: &[usize]) {
        arguments.for_each_written(at, |_, _, range| self.set(range));
    }

    /// The machine has marked what the kernel wrote, wherever that lies.
    pub fn after_ptx(&self, kernel: &str, arguments: &ArgumentList, at: &[usize]) -> Outcome {
        let mut outcome = Ok(());
        arguments.for_each_written(at, |parameter, start, range| {
            if outcome.is_ok() {
                let what =
                    format_args!("parameter {parameter} of kernel {kernel}, which is pinned");
                outcome = self.settle(range, start, Some(parameter), what);
            }
        });
        outcome
    }

    /// An operand that the function may write is not judged, since it may be overwritten unread.
    pub fn before_host_function(&self, name: &str, operands: &[Extent], at: &[usize]) -> Outcome {
        for (number, (operand, &start)) in operands.iter().zip(at).enumerate() {
            for range in operand.ranges(start) {
                if operand.is_written {
                    self.set(range);
                } else {
                    let what = format_args!("operand {number} of host function {name}");
                    self.refuse_computed(range, start, Some(number), what)?;
                }
            }
        }
        Ok(())
    }

    /// # Safety
    /// The queue contract, and all the work that the call must follow has finished.
    pub unsafe fn after_library_call(&self, problem: &Problem, call: &PlanArguments) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe {
            match &problem.work {
                Work::Matmul(shape) => product::follow(self, problem, shape, call),
                Work::Conv(shape) | Work::ConvData(shape) | Work::ConvFilter(shape) => {
                    conv::follow(self, problem, shape, call)
                }
                Work::Attention(shape) => attention::follow(self, problem, shape, call),
            }
        }
        self.settle_result(call.at[OUT], problem.lens()[OUT] * problem.result_kind.size())
    }

    /// [`settle`](Self::settle), for the result of one of our own routines.
    fn settle_result(&self, start: usize, bytes: usize) -> Outcome {
        self.settle(start..start + bytes, start, None, "a result that is pinned")
    }

    /// Clears the marks that an operation has left outside the pool, in an operand that begins at `start`.
    /// In pinned memory its results have reached the host.
    fn settle(
        &self,
        range: Range<usize>,
        start: usize,
        parameter: Option<usize>,
        what: impl Display,
    ) -> Outcome {
        if !self.is_checking {
            return Ok(());
        }
        match self.pages.space_of(range.start) {
            Some(Space::Device) => return Ok(()),
            Some(Space::Pinned) => self.refuse_computed(range.clone(), start, parameter, what)?,
            None => {}
        }
        self.marks.forget(range);
        Ok(())
    }

    /// Fails if `range`, which the host is given, has a computed byte. It lies in `what`, which begins at `start`.
    fn refuse_computed(
        &self,
        range: Range<usize>,
        start: usize,
        parameter: Option<usize>,
        what: impl Display,
    ) -> Outcome {
        match self.is_checking.then(|| self.marks.first_unset(range, true)).flatten() {
            Some((address, mark)) => {
                Err(reached_host(&self.marks.origin(mark), address - start, parameter, &what))
            }
            None => Ok(()),
        }
    }

    /// The mark for what our routine `reader` computes from a byte of its `operand` that has `mark`.
    fn derived(&self, mark: Mark, reader: &str, operand: &str) -> Mark {
        if mark != Mark::UNSET {
            return mark;
        }
        let origin = format!("a read of {operand} by kernel {reader}");
        self.marks.computed(&origin, || origin.clone())
    }

    /// Calls `visit` for each run of an input's elements that are not set, with their numbers and the mark for
    /// what is computed from them.
    fn for_each_input(&self, input: Input, mut visit: impl FnMut(Range<usize>, Mark)) {
        let Input { address, len, size, reader, name } = input;
        if !self.is_checking {
            return;
        }
        let mut of_unset = None;
        self.marks.for_each_unset(address..address + len * size, |run, mark| {
            let mark = match mark {
                Mark::UNSET => *of_unset.get_or_insert_with(|| self.derived(mark, reader, name)),
                computed => computed,
            };
            visit((run.start - address) / size..(run.end - address).div_ceil(size), mark);
        });
    }

    fn read(&self, input: Input) -> Elements {
        let mut marks = Vec::new();
        self.for_each_input(input, |run, mark| {
            marks.resize(input.len, Mark::SET);
            marks[run].fill(mark);
        });
        Elements(marks)
    }

    /// Marks consecutive elements of `size` bytes.
    fn write(&self, address: usize, size: usize, marks: impl Iterator<Item = Mark>) {
        let (mut run, mut current) = (address..address, Mark::SET);
        for mark in marks {
            if mark != current {
                self.marks.mark(run.clone(), current);
                (run.start, current) = (run.end, mark);
            }
            run.end += size;
        }
        self.marks.mark(run, current);
    }
}

/// An operand that one of our own routines reads.
#[derive(Clone, Copy)]
struct Input {
    address: usize,
    len: usize,
    /// That of an element.
    size: usize,
    /// What reports call the routine, and the operand.
    reader: &'static str,
    name: &'static str,
}

/// Gives the operands of a library call, by their place and their name. One that the problem lacks is empty.
fn inputs(
    problem: &Problem,
    call: &PlanArguments,
    reader: &'static str,
) -> impl Fn(usize, &'static str) -> Input {
    let (at, lens, kinds) = (call.at, problem.lens(), problem.kinds());
    move |operand, name| {
        let (address, len, size) = (at[operand], lens[operand], kinds[operand].size());
        Input { address, len, size, reader, name }
    }
}

/// For each element of an input, the mark of what is computed from it. It is empty if all are set.
#[derive(Default)]
struct Elements(Vec<Mark>);

impl Elements {
    fn are_set(&self) -> bool {
        self.0.is_empty()
    }

    fn get(&self, index: usize) -> Mark {
        self.0.get(index).copied().unwrap_or_default()
    }
}

/// The mark of a result that depends on values with these marks.
fn joined(marks: impl IntoIterator<Item = Mark>) -> Mark {
    marks.into_iter().find(|&mark| mark != Mark::SET).unwrap_or_default()
}

/// `origin` is a phrase that ends with a kernel and perhaps a line, as in "… kernel scale, at scale.cu:3".
#[cold]
fn reached_host(
    origin: &str,
    offset: usize,
    parameter: Option<usize>,
    what: &dyn Display,
) -> Cause {
    let (read, line) = origin.rsplit_once(", at ").unzip();
    let kernel = read.unwrap_or(origin).rsplit_once(" kernel ").map(|(_, kernel)| kernel);
    let advice = match origin.starts_with("a shuffle") {
        true => "that shuffle has the wrong mask or lane",
        false => "a fill, an upload or a store is missing before that read",
    };
    Box::new(ErrorKind::KernelFault {
        kernel: kernel.unwrap_or("of unknown name").into(),
        mistake: KernelMistake::Unset,
        description: format!(
            "a result that was computed from an unset value has reached the host, at offset {offset} \
             of {what}. The value came from {origin}. Probably {advice}"
        ),
        parameter,
        offset: i64::try_from(offset).ok(),
        block: None,
        thread: None,
        line: line.map(Into::into),
    })
}
