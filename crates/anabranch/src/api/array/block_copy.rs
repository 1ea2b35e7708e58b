//! Copies by a list of blocks.

use std::sync::Arc;

use bytemuck::Pod;

use super::paged::{MOST_BLOCKS, block_bytes};
use super::{AsView, AsViewMut};
use crate::api::stream::Stream;
use crate::backend::{BlockCopy, Builtin, Operation};
use crate::base::error::{Call, Outcome, Result, invalid};
use crate::base::memory::Space;
use crate::order::Bits;
use crate::runtime::{Access, Paging};

impl Stream {
    /// For each pair, copies the block of `from` with the first number to the block of `to` with the
    /// second. Block `n` is the `block_len` elements from `n * block_len` on. Either side may be pinned,
    /// and both belong to this stream's device.
    ///
    /// This is one operation, which is ordered only with the work on these blocks. A graph keeps the list
    /// that it was captured with. A source may repeat, but a destination may not, and each number must
    /// be less than 2²⁴.
    #[track_caller]
    pub fn copy_blocks<T: Pod>(
        &self,
        from: &impl AsView<T>,
        to: &mut impl AsViewMut<T>,
        block_len: usize,
        pairs: &[(u32, u32)],
    ) -> Result<()> {
        let (from, to) = (from.as_view().read(), to.as_view_mut().write());
        self.enter("copy_blocks", |call| {
            let bytes = block_bytes::<T>(block_len)?;
            let [read, written] = block_sets(pairs, bytes, &from, &to)?;
            let written = Arc::new(written);
            let source = Paging::fixed(bytes, Arc::new(read), Arc::default());
            let destination = Paging::fixed(bytes, written.clone(), written);
            let accesses = [
                Access { paging: Some(&source), ..from },
                Access { paging: Some(&destination), ..to },
            ];
            // SAFETY: the accesses have the pairs' blocks, and a mutable view overlaps no other.
            unsafe { self.submit_block_copy(call, bytes, pairs, &accesses) }
        })
    }

    /// Like [`copy_blocks`](Self::copy_blocks), within one array. No block may be both a source and a
    /// destination.
    #[track_caller]
    pub fn copy_blocks_within<T: Pod>(
        &self,
        array: &mut impl AsViewMut<T>,
        block_len: usize,
        pairs: &[(u32, u32)],
    ) -> Result<()> {
        let array = array.as_view_mut().write();
        self.enter("copy_blocks_within", |call| {
            let bytes = block_bytes::<T>(block_len)?;
            let [mut used, written] = block_sets(pairs, bytes, &array, &array)?;
            for (index, &(from, to)) in pairs.iter().enumerate() {
                if Bits::has(written.words(), from as usize) {
                    let writer = first_writer(pairs, from);
                    let reason =
                        format!("pair {index} reads block {from}, which pair {writer} writes");
                    return Err(invalid("block list", reason));
                }
                used.insert(to as usize);
            }
            let paging = Paging::fixed(bytes, Arc::new(used), Arc::new(written));
            let access = Access { paging: Some(&paging), ..array };
            // SAFETY: the access has the pairs' blocks, and none of those that are written is read.
            unsafe { self.submit_block_copy(call, bytes, pairs, &[access]) }
        })
    }

    /// # Safety
    /// The first access has the sources and the last writes the destinations. No destination overlaps
    /// another, or a source.
    unsafe fn submit_block_copy(
        &self,
        call: Call,
        block_bytes: usize,
        pairs: &[(u32, u32)],
        accesses: &[Access],
    ) -> Outcome {
        if pairs.is_empty() {
            return Ok(());
        }
        let copy = BlockCopy {
            block_bytes,
            pairs: pairs.iter().map(|&pair| pair.into()).collect(),
            is_pinned: accesses.iter().any(|access| access.buffer.space() == Space::Pinned),
        };
        // SAFETY: the caller's promise.
        unsafe { self.core.submit(call, &Operation::Builtin(Builtin::CopyBlocks(copy)), accesses) }
    }
}

/// The sources and the destinations. Fails if a block is out of range, or is written twice.
fn block_sets(
    pairs: &[(u32, u32)],
    block_bytes: usize,
    from: &Access,
    to: &Access,
) -> Outcome<[Bits; 2]> {
    let [sources, destinations] = [from, to].map(|side| side.range.len() / block_bytes);
    let (mut read, mut written) = (Bits::default(), Bits::default());
    for (index, &(from, to)) in pairs.iter().enumerate() {
        let check = |verb: &str, block: u32, blocks: usize| {
            let problem = if block as usize >= blocks {
                format!("that array has {blocks} blocks of {block_bytes} bytes")
            } else if block >= MOST_BLOCKS {
                format!("a number must be less than {MOST_BLOCKS}")
            } else {
                return Ok(block as usize);
            };
            Err(invalid("block list", format!("pair {index} {verb} block {block}, but {problem}")))
        };
        read.insert(check("reads", from, sources)?);
        if Bits::has(written.words(), check("writes", to, destinations)?) {
            let reason =
                format!("pairs {} and {index} both write block {to}", first_writer(pairs, to));
            return Err(invalid("block list", reason));
        }
        written.insert(to as usize);
    }
    Ok([read, written])
}

/// The place of the first pair whose destination is `block`.
fn first_writer(pairs: &[(u32, u32)], block: u32) -> usize {
    pairs.iter().take_while(|pair| pair.1 != block).count()
}
