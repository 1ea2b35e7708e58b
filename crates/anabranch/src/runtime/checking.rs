//! Watches what a kernel or foreign code writes, for [`check_kernels`](crate::Config::check_kernels).
//!
//! The checks are ordinary operations before and after it. All of them write one buffer of digests,
//! which keeps them in order in a graph too.

use std::sync::Arc;

use super::memory::MARGIN;
use super::{Access, Buffer, StreamCore};
use crate::backend::{Builtin, Operation};
use crate::base::error::{Call, Cause, ErrorKind, KernelMistake, Outcome};
use crate::base::memory::{Space, slice};

/// What a margin holds while it is watched.
const PAINT: u8 = 0xA7;
/// The digests of one operand from before and after.
const PAIR: usize = size_of::<[u64; 2]>();

/// The code that is watched.
pub(crate) struct Suspect<'a> {
    pub name: &'a str,
    /// The number by which the user knows each access.
    pub parameter: &'a dyn Fn(usize) -> usize,
}

/// The bytes before or after the array of a written access.
struct Margin<'a> {
    memory: Arc<Buffer>,
    /// The written access that the margin lies next to. Whoever may write there has the margin to itself too.
    beside: Access<'a>,
    parameter: usize,
    /// Where it starts, from the start of the access.
    offset: i64,
}

/// All that the host needs to judge a report, which has the pairs of digests and then the margins.
struct Judge {
    kernel: String,
    call: Call,
    /// The parameter of each pair.
    read: Vec<usize>,
    /// The parameter, the offset and the length of the access for each margin.
    margins: Vec<(usize, i64, usize)>,
}

impl StreamCore {
    /// Calls `submit`, which submits the suspect with the accesses that it is given. Those start with
    /// `accesses`. If the suspect is found to have written elsewhere, the device fails.
    #[cold]
    #[inline(never)]
    pub fn watch(
        &self,
        call: Call,
        suspect: Suspect,
        accesses: &[Access],
        submit: &dyn Fn(&[Access]) -> Outcome,
    ) -> Outcome {
        let (mut read, mut margins) = (Vec::new(), Vec::new());
        for (place, access) in accesses.iter().enumerate() {
            self.device.check_owns("array", access.buffer.device())?;
            // Other work may be using the rest of a paged array.
            if access.paging.is_none() && !access.range.is_empty() {
                let parameter = (suspect.parameter)(place);
                match access.is_write() {
                    true => margins.extend(self.margins(call, access, parameter)?),
                    false => read.push((access.clone(), parameter)),
                }
            }
        }
        let judge = Judge {
            kernel: suspect.name.into(),
            call,
            read: read.iter().map(|&(_, parameter)| parameter).collect(),
            margins: Vec::from_iter(
                margins.iter().map(|one| (one.parameter, one.offset, one.beside.range.len())),
            ),
        };
        let new = |space, bytes| Buffer::new(call, &self.device, space, bytes, self.user());
        let pairs = PAIR * read.len();
        let (digests, report) =
            (new(Space::Device, pairs + 1)?, new(Space::Pinned, judge.bytes())?);
        let (digests, report) = (digests.write(), report.write());

        let step = |operation: Operation, operands: &[Access]| {
            let accesses = [operands, std::slice::from_ref(&digests)].concat();
            // SAFETY: each call below gives the operands of its operation, and no two of those overlap.
            // A margin is pool memory that lives as long as the array beside it, and is ordered with it.
            unsafe { self.submit(call.labelled("check_kernels"), &operation, &accesses) }
        };
        let take_digests = |half: usize| {
            read.iter().enumerate().try_for_each(|(pair, (access, _))| {
                let digest = Builtin::Digest { bytes: access.range.len() };
                let to = digests.part(PAIR * pair + 8 * half, 8);
                step(Operation::Builtin(digest), &[access.clone(), to])
            })
        };
        let copy = |bytes| Operation::Copy { bytes, both_pinned: false, offset: 0 };

        take_digests(0)?;
        for Margin { memory, beside, .. } in &margins {
            let paint = Builtin::Fill { len: MARGIN, element: [PAINT][..].into() };
            step(Operation::Builtin(paint), &[memory.write(), beside.clone()])?;
        }
        submit(&[accesses, std::slice::from_ref(&digests)].concat())?;
        take_digests(1)?;
        if pairs > 0 {
            step(copy(pairs), &[digests.part(0, pairs), report.part(0, pairs)])?;
        }
        for (index, Margin { memory, beside, .. }) in margins.iter().enumerate() {
            let to = report.part(pairs + MARGIN * index, MARGIN);
            step(copy(MARGIN), &[memory.read(), to, beside.clone()])?;
        }
        // SAFETY: the first operand is the report, which is pinned.
        let body = move |at: &[usize]| judge.judge(unsafe { slice(at[0], judge.bytes()) });
        // The verdict declares the suspect's accesses too, so that it comes before anything can read the suspect's
        // results.
        step(
            Operation::host_function("check_kernels", Vec::new(), body),
            &[&[report][..], accesses].concat(),
        )
    }

    /// The margins that a written access reaches.
    fn margins<'a>(
        &self,
        call: Call,
        access: &Access<'a>,
        parameter: usize,
    ) -> Outcome<Vec<Margin<'a>>> {
        // This also keeps a graph's temporary out of the arena, where it would have no margins.
        let start = access.address(self.user())?;
        let range = &access.range;
        let sides = [
            (range.start == 0).then_some(-(MARGIN as isize)),
            (range.end == access.buffer.bytes()).then_some(range.len() as isize),
        ];
        let margin = |offset: isize| {
            let address = start.wrapping_add_signed(offset);
            let memory = Buffer::foreign(call, &self.device, address, MARGIN, Box::new(()));
            Margin { memory, beside: access.clone(), parameter, offset: offset as i64 }
        };
        let has_margins = access.buffer.has_margins();
        Ok(sides.into_iter().flatten().filter(|_| has_margins).map(margin).collect())
    }
}

impl Judge {
    fn bytes(&self) -> usize {
        PAIR * self.read.len() + MARGIN * self.margins.len()
    }

    fn judge(&self, report: &[u8]) -> Outcome {
        let (pairs, margins) = report.split_at(PAIR * self.read.len());
        // An overrun comes first, since it may also have changed an operand that is only read.
        for (&(parameter, start, bytes), margin) in self.margins.iter().zip(margins.chunks(MARGIN))
        {
            if let Some(changed) = margin.iter().position(|&byte| byte != PAINT) {
                let offset = start + changed as i64;
                let what = format!(
                    "a write at offset {offset} of parameter {parameter}, which has {bytes} bytes"
                );
                return Err(self.fault(KernelMistake::OutOfBounds, what, parameter, Some(offset)));
            }
        }
        for (&parameter, pair) in self.read.iter().zip(pairs.chunks(PAIR)) {
            if pair[..8] != pair[8..] {
                let what = format!("a write to parameter {parameter}, which may only be read");
                return Err(self.fault(KernelMistake::ReadOnly, what, parameter, None));
            }
        }
        Ok(())
    }

    fn fault(
        &self,
        mistake: KernelMistake,
        what: String,
        parameter: usize,
        offset: Option<i64>,
    ) -> Cause {
        let Call { name, location } = self.call;
        Box::new(ErrorKind::KernelFault {
            kernel: self.kernel.clone(),
            mistake,
            description: format!("{what}, in the `{name}` at {location}"),
            parameter: Some(parameter),
            offset,
            block: None,
            thread: None,
            line: None,
        })
    }
}
