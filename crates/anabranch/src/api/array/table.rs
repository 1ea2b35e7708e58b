//! Arrays of device pointers.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;

use super::{Array, ViewMut};
use crate::api::stream::Stream;
use crate::base::error::Result;
use crate::runtime::{Access, Buffer, Mode};

/// A device array of pointers to other arrays, for kernels that take `T**`.
///
/// The table keeps its targets' memory alive. Passing `&table` to a kernel reads all of them, and
/// `&mut table` writes all of them, in order with other work on those arrays.
pub struct PointerTable<T> {
    pointers: Array<usize>,
    targets: Vec<(Arc<Buffer>, Range<usize>)>,
    /// The number of elements in each target.
    pub(crate) lens: Vec<usize>,
    _elements: PhantomData<fn() -> T>,
}

impl Stream {
    /// Uploads a table of pointers to `targets`. An empty array's pointer is null.
    #[track_caller]
    pub fn pointer_table<'a, T: Pod>(
        &self,
        targets: impl IntoIterator<Item = ViewMut<'a, T>>,
    ) -> Result<PointerTable<T>> {
        self.enter("pointer_table", |call| {
            let (mut addresses, mut kept, mut lens) = (Vec::new(), Vec::new(), Vec::new());
            for target in targets {
                self.check_owns("array", target.device())?;
                let access = target.write();
                addresses.push(access.address(self.core.user())?);
                lens.push(target.len());
                kept.push((access.buffer.clone(), access.range));
            }
            Ok(PointerTable {
                pointers: self.uploaded(call, &addresses)?,
                targets: kept,
                lens,
                _elements: PhantomData,
            })
        })
    }
}

impl<T> PointerTable<T> {
    /// The number of pointers.
    pub fn len(&self) -> usize {
        self.targets.len()
    }

    /// Whether there are no pointers.
    pub fn is_empty(&self) -> bool {
        self.targets.is_empty()
    }

    /// The access to the pointers themselves, then one to each target.
    pub(crate) fn accesses(&self, mode: Mode) -> impl Iterator<Item = Access<'_>> {
        let targets = self.targets.iter().map(move |(buffer, range)| Access {
            buffer,
            range: range.clone(),
            mode,
            paging: None,
        });
        std::iter::once(self.pointers.view().read()).chain(targets)
    }
}

impl<T> fmt::Debug for PointerTable<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PointerTable({} on {})", self.len(), self.pointers.device())
    }
}
