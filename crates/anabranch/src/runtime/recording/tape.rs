//! What a capture has recorded.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::berths::Berths;
use super::outside::Outside;
use crate::backend::Operation;
use crate::base::error::{Label, Outcome, Place, invalid};
use crate::runtime::{Access, Buffer, Choice, Mode, Paging, Selection};

/// The operations of a capture, in the order in which they were issued.
#[derive(Default)]
pub(crate) struct Tape {
    pub(in crate::runtime) steps: Vec<TapeStep>,
    /// Each buffer once, so that its reference count tells whether anyone else still has it.
    pub(in crate::runtime) buffers: Vec<Arc<Buffer>>,
    /// The place of each buffer in that list, by its address.
    places: HashMap<usize, usize>,
    /// The sets of blocks that paged uses refer to. Each is listed once.
    pub(in crate::runtime) selections: Vec<Arc<Selection>>,
    /// The place of each selection in that list and what it held, by its address.
    chosen: HashMap<usize, (usize, Arc<Choice>)>,
    /// The one cuBLAS workspace of the capture's foreign code.
    pub(super) workspace: Option<Arc<Buffer>>,
    pub(super) berths: Berths,
    pub(super) outside: Outside,
}

pub(in crate::runtime) struct TapeStep {
    pub name: Box<str>,
    pub location: Place,
    pub operation: Operation,
    /// Within a graph, a paged use counts as one of all its range.
    pub uses: Vec<Use>,
    /// The paged ones among those, each with its place.
    pub paged: Vec<(usize, PagedUse)>,
    /// For foreign code, whether it was given a berth for each use.
    pub berthed: Vec<bool>,
}

/// An access to the buffer at some place in a list.
#[derive(Clone, Debug)]
pub(in crate::runtime) struct Use {
    pub buffer: usize,
    pub range: Range<usize>,
    pub write: bool,
}

/// A [`Paging`] whose selection is named by its index in the tape.
#[derive(Clone, Copy)]
pub(in crate::runtime) struct PagedUse {
    pub block_bytes: usize,
    pub selection: usize,
}

impl Tape {
    pub(super) fn find(&self, buffer: &Buffer) -> Option<usize> {
        self.places.get(&std::ptr::from_ref(buffer).addr()).copied()
    }

    pub(super) fn place(&mut self, buffer: &Arc<Buffer>) -> usize {
        *self.places.entry(Arc::as_ptr(buffer).addr()).or_insert_with(|| {
            self.buffers.push(buffer.clone());
            self.buffers.len() - 1
        })
    }

    pub(super) fn push<'a>(
        &mut self,
        Label { name, location }: Label,
        operation: Operation,
        accesses: impl Iterator<Item = Access<'a>>,
        berthed: Vec<bool>,
    ) -> Outcome {
        let (mut uses, mut paged) = (Vec::new(), Vec::new());
        for access in accesses {
            if let Some(paging) = access.paging {
                paged.push((uses.len(), self.page(paging)?));
            }
            let (buffer, write) = (self.place(access.buffer), access.is_write());
            uses.push(Use { buffer, range: access.range, write });
        }
        self.steps.push(TapeStep { name: name.into(), location, operation, uses, paged, berthed });
        Ok(())
    }

    pub(super) fn page(
        &mut self,
        Paging { block_bytes, choice, selection }: &Paging,
    ) -> Outcome<PagedUse> {
        let (place, first) =
            self.chosen.entry(Arc::as_ptr(selection).addr()).or_insert_with(|| {
                self.selections.push(selection.clone());
                (self.selections.len() - 1, choice.clone())
            });
        if !Arc::ptr_eq(first, choice) {
            let reason = "it has been assigned since this capture first used it, but all the nodes \
                          of a graph see a set alike; use a second set";
            return Err(invalid("block set", reason));
        }
        Ok(PagedUse { block_bytes: *block_bytes, selection: *place })
    }
}

impl TapeStep {
    /// Each use, with its paging if it has any.
    pub fn operands(&self) -> impl Iterator<Item = (&Use, Option<PagedUse>)> {
        let mut paged = self.paged.iter().peekable();
        let uses = self.uses.iter().enumerate();
        uses.map(move |(place, one)| {
            (one, paged.next_if(|next| next.0 == place).map(|next| next.1))
        })
    }
}

impl Use {
    pub fn access<'a>(&self, buffer: &'a Arc<Buffer>, paging: Option<&'a Paging>) -> Access<'a> {
        let mode = if self.write { Mode::Write } else { Mode::Read };
        Access { buffer, range: self.range.clone(), mode, paging }
    }
}
