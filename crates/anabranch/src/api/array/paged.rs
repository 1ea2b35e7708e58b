//! Arrays as pools of blocks, of which an operation uses a few.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use super::{AsView, AsViewMut, View};
use crate::base::error::{Call, Outcome, Result, invalid};
use crate::order::Bits;
use crate::runtime::{Access, Choice, Mode, Paging, Selection};

/// The numbers of the blocks that operations read and write in paged arrays, such as the keys and
/// values of a language model. They neither wait for work on other blocks, nor hold it up.
///
/// A graph sees the set as it is at each replay, just as it sees the contents of an array. One set
/// can serve any number of arrays, on any devices.
///
/// ```
/// use anabranch::{BlockSet, Device, Grid, In, OutPaged};
///
/// let device = Device::global()?;
/// let mark = device
///     .kernel::<(OutPaged<i32>, In<u32>)>("mark")
///     .cuda(
///         r#"extern "C" __global__ void mark(int* pool, const unsigned* block) {
///             pool[*block * 2 + threadIdx.x] = 1;
///         }"#,
///     )
///     .cpu(|(mut pool, block)| pool.get_mut(block[0]).unwrap().fill(1))
///     .load()?;
///
/// let stream = device.streams().compute();
/// let (mut pool, mut block) = (stream.zeros(3 * 2)?, stream.zeros(1)?);
/// let mut blocks = BlockSet::new();
/// let graph = device.capture(|s| {
///     // SAFETY: at each replay, the set has the one block that the kernel writes.
///     unsafe { s.launch(&mark, Grid::linear(2, 2), (&mut blocks.of_mut(&mut pool, 2)?, &block)) }
/// })?;
/// for number in [2, 0] {
///     stream.upload(&[number], &mut block)?;
///     blocks.assign([], [number])?;
///     stream.replay(&graph)?;
/// }
/// assert_eq!(stream.to_vec(&pool)?.wait()?, [1, 1, 0, 0, 1, 1]);
/// # Ok::<(), anabranch::Error>(())
/// ```
pub struct BlockSet {
    /// The same as the selection's, but read with no lock.
    choice: Arc<Choice>,
    selection: Arc<Selection>,
}

/// An array of which an operation may read all the blocks in a [`BlockSet`], and no others.
pub struct Paged<'a, T> {
    pub(crate) view: View<'a, T>,
    pub(crate) paging: Paging,
}

/// Like [`Paged`], and the operation may write the set's written blocks.
#[derive(Debug)]
pub struct PagedMut<'a, T>(Paged<'a, T>);

/// Block numbers lie below this, so that a stray one cannot make a huge set.
pub(super) const MOST_BLOCKS: u32 = 1 << 24;

impl BlockSet {
    /// An empty set.
    pub fn new() -> Self {
        let choice = Arc::<Choice>::default();
        Self { selection: Arc::new(Selection::new(choice.clone())), choice }
    }

    /// Replaces the set, for the operations and replays that are issued from now on. A written block
    /// may also be read, and a number may repeat.
    ///
    /// Each number must be less than 2²⁴. Otherwise the set stays as it was.
    #[track_caller]
    pub fn assign(
        &mut self,
        read: impl IntoIterator<Item = u32>,
        written: impl IntoIterator<Item = u32>,
    ) -> Result<()> {
        Call::run("BlockSet::assign", |_| {
            let written = with_numbers(Bits::default(), written)?;
            let used = with_numbers(written.clone(), read)?;
            self.choice = Arc::new(Choice {
                count: used.count(),
                used: Arc::new(used),
                written: Arc::new(written),
            });
            self.selection.set(self.choice.clone());
            Ok(())
        })
    }

    /// These blocks of `array`, to read. Block `n` is the `block_len` elements from `n * block_len` on.
    ///
    /// If `array` is all of one that can [grow](crate::Stream::grow), and is not empty, a graph can
    /// also use the blocks that it gains later.
    #[track_caller]
    pub fn of<'a, T>(
        &'a self,
        array: &'a impl AsView<T>,
        block_len: usize,
    ) -> Result<Paged<'a, T>> {
        Call::run("BlockSet::of", |_| self.divide(array.as_view(), block_len))
    }

    /// Like [`of`](Self::of), to write too.
    #[track_caller]
    pub fn of_mut<'a, T>(
        &'a self,
        array: &'a mut impl AsViewMut<T>,
        block_len: usize,
    ) -> Result<PagedMut<'a, T>> {
        let view = array.as_view_mut().into_view();
        Call::run("BlockSet::of_mut", |_| self.divide(view, block_len).map(PagedMut))
    }

    fn divide<'a, T>(&self, view: View<'a, T>, block_len: usize) -> Outcome<Paged<'a, T>> {
        let block_bytes = block_bytes::<T>(block_len)?;
        let Self { choice, selection } = self;
        let paging = Paging { block_bytes, choice: choice.clone(), selection: selection.clone() };
        paging.check(view.bytes()).map(|()| Paged { view, paging })
    }
}

/// The size of a block, which must not be empty.
pub(super) fn block_bytes<T>(block_len: usize) -> Outcome<usize> {
    let bytes = super::size_in_bytes::<T>(block_len)?;
    if bytes == 0 {
        let reason = format!("{block_len} elements of {} bytes are empty", size_of::<T>());
        return Err(invalid("block length", reason));
    }
    Ok(bytes)
}

fn with_numbers(mut bits: Bits, numbers: impl IntoIterator<Item = u32>) -> Outcome<Bits> {
    numbers.into_iter().try_for_each(|number| match number {
        ..MOST_BLOCKS => {
            bits.insert(number as usize);
            Ok(())
        }
        _ => Err(invalid("block number", format!("{number} is not less than {MOST_BLOCKS}"))),
    })?;
    Ok(bits)
}

impl<T> Paged<'_, T> {
    pub(crate) fn read(&self) -> Access<'_> {
        let mut access = Access { paging: Some(&self.paging), ..self.view.read() };
        // Whoever has all of an array has what it will grow by. Empty views do not show that they do.
        if !access.range.is_empty() && access.range == (0..access.buffer.usable_bytes()) {
            access.range.end = access.buffer.bytes();
        }
        access
    }
}

impl<T> PagedMut<'_, T> {
    pub(crate) fn write(&self) -> Access<'_> {
        self.read().with_mode(Mode::Write)
    }
}

impl<'a, T> Deref for PagedMut<'a, T> {
    type Target = Paged<'a, T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Default for BlockSet {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for BlockSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Choice { count, written, .. } = &*self.choice;
        write!(f, "BlockSet({count} blocks, {} written)", written.count())
    }
}

impl<T> fmt::Debug for Paged<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Paged({:?} in blocks of {} bytes)", self.view, self.paging.block_bytes)
    }
}
