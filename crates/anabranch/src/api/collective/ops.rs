//! The operations of a communicator.

use bytemuck::Pod;

use super::Communicator;
use crate::api::array::{AsView, AsViewMut};
use crate::api::stream::Stream;
use crate::backend::{Collective, Message, Operation, Reduce, Reduction, Shared};
use crate::base::error::{Call, Outcome, Result, check_len, invalid, unsupported};
use crate::base::number::{Number, NumberKind};
use crate::runtime::Access;

/// What a collective reads and writes.
enum Data<'a> {
    Apart(Access<'a>, Access<'a>),
    /// With the offsets in bytes at which the input and the result start.
    InPlace(Access<'a>, [usize; 2]),
}

impl Stream {
    /// Combines all ranks' `from`, element by element, into every rank's `to`.
    ///
    /// No reduction takes 16-bit integers.
    #[track_caller]
    pub fn all_reduce<T: Number>(
        &self,
        communicator: &Communicator,
        reduction: Reduction,
        from: &impl AsView<T>,
        to: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        let (from, to) = (from.as_view(), to.as_view_mut());
        self.enter("all_reduce", |call| {
            check_len("the destination", from.len(), to.len())?;
            let what = Collective::AllReduce(reduce::<T>(reduction, to.len())?);
            self.collective(call, communicator, what, Data::Apart(from.read(), to.write()))
        })
    }

    /// Like [`all_reduce`](Self::all_reduce), with the result replacing `values`.
    #[track_caller]
    pub fn all_reduce_in_place<T: Number>(
        &self,
        communicator: &Communicator,
        reduction: Reduction,
        values: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        let values = values.as_view_mut();
        self.enter("all_reduce_in_place", |call| {
            let what = Collective::AllReduce(reduce::<T>(reduction, values.len())?);
            self.collective(call, communicator, what, Data::InPlace(values.write(), [0; 2]))
        })
    }

    /// Combines all ranks' `whole`, element by element, and gives each rank its `part` of the result.
    #[track_caller]
    pub fn reduce_scatter<T: Number>(
        &self,
        communicator: &Communicator,
        reduction: Reduction,
        whole: &impl AsView<T>,
        part: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        let (whole, part) = (whole.as_view(), part.as_view_mut());
        self.enter("reduce_scatter", |call| {
            check_len("the part", communicator.part_of(whole.len())?, part.len())?;
            let what = Collective::ReduceScatter(reduce::<T>(reduction, part.len())?);
            self.collective(call, communicator, what, Data::Apart(whole.read(), part.write()))
        })
    }

    /// Like [`reduce_scatter`](Self::reduce_scatter), with the result replacing this rank's part of
    /// `whole`. The rest is unchanged.
    #[track_caller]
    pub fn reduce_scatter_in_place<T: Number>(
        &self,
        communicator: &Communicator,
        reduction: Reduction,
        whole: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        let whole = whole.as_view_mut();
        self.enter("reduce_scatter_in_place", |call| {
            let len = communicator.part_of(whole.len())?;
            let what = Collective::ReduceScatter(reduce::<T>(reduction, len)?);
            let own = communicator.rank() * len * size_of::<T>();
            self.collective(call, communicator, what, Data::InPlace(whole.write(), [0, own]))
        })
    }

    /// Puts all ranks' `part`, in the order of the ranks, into every rank's `whole`.
    #[track_caller]
    pub fn all_gather<T: Pod>(
        &self,
        communicator: &Communicator,
        part: &impl AsView<T>,
        whole: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        let (part, whole) = (part.as_view(), whole.as_view_mut());
        self.enter("all_gather", |call| {
            check_len("the whole", part.len().saturating_mul(communicator.size()), whole.len())?;
            let what = Collective::AllGather { bytes: part.bytes() };
            self.collective(call, communicator, what, Data::Apart(part.read(), whole.write()))
        })
    }

    /// Like [`all_gather`](Self::all_gather), where `whole` already holds this rank's part.
    #[track_caller]
    pub fn all_gather_in_place<T: Pod>(
        &self,
        communicator: &Communicator,
        whole: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        let whole = whole.as_view_mut();
        self.enter("all_gather_in_place", |call| {
            let bytes = communicator.part_of(whole.len())? * size_of::<T>();
            let operands = Data::InPlace(whole.write(), [communicator.rank() * bytes, 0]);
            self.collective(call, communicator, Collective::AllGather { bytes }, operands)
        })
    }

    /// Copies the `values` of rank `root` to those of every other rank.
    #[track_caller]
    pub fn broadcast<T: Pod>(
        &self,
        communicator: &Communicator,
        root: usize,
        values: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        let values = values.as_view_mut().write();
        self.enter("broadcast", |call| {
            let root = check_rank("root", root, communicator.size())?;
            let what = Collective::Broadcast { root, bytes: values.range.len() };
            self.collective(call, communicator, what, Data::InPlace(values, [0; 2]))
        })
    }

    /// Sends `values` to another rank, which must [`receive`](Self::receive) as many bytes.
    ///
    /// The communicator's later operations wait until it has. So ranks that send to each other, or
    /// round a ring, use [`send_receive`](Self::send_receive).
    #[track_caller]
    pub fn send<T: Pod>(
        &self,
        communicator: &Communicator,
        to: usize,
        values: &impl AsView<T>,
    ) -> Result<()> {
        let values = values.as_view().read();
        self.enter("send", |call| {
            let what = communicator.transfer(Some((to, &values)), None)?;
            self.collective(call, communicator, what, Data::InPlace(values, [0; 2]))
        })
    }

    /// Receives into `values` what another rank [sends](Self::send).
    #[track_caller]
    pub fn receive<T: Pod>(
        &self,
        communicator: &Communicator,
        from: usize,
        values: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        let values = values.as_view_mut().write();
        self.enter("receive", |call| {
            let what = communicator.transfer(None, Some((from, &values)))?;
            self.collective(call, communicator, what, Data::InPlace(values, [0; 2]))
        })
    }

    /// A [`send`](Self::send) and a [`receive`](Self::receive) at once, so that neither waits for the
    /// other. `to` and `from` may both be this rank.
    #[track_caller]
    pub fn send_receive<T: Pod, U: Pod>(
        &self,
        communicator: &Communicator,
        to: usize,
        sent: &impl AsView<T>,
        from: usize,
        received: &mut impl AsViewMut<U>,
    ) -> Result<()> {
        let (sent, received) = (sent.as_view().read(), received.as_view_mut().write());
        self.enter("send_receive", |call| {
            let what = communicator.transfer(Some((to, &sent)), Some((from, &received)))?;
            self.collective(call, communicator, what, Data::Apart(sent, received))
        })
    }

    /// The operands have the sizes that `what` implies.
    fn collective(
        &self,
        call: Call,
        communicator: &Communicator,
        what: Collective,
        operands: Data,
    ) -> Outcome {
        self.check_owns("communicator", communicator.device())?;
        let token = communicator.0.token.write();
        let (accesses, offsets) = match operands {
            Data::Apart(from, to) => (&[token, from, to][..], [0; 2]),
            Data::InPlace(both, offsets) => (&[token, both][..], offsets),
        };
        if accesses[1..].iter().all(|access| access.range.is_empty()) {
            return Ok(());
        }
        let member = Shared(communicator.0.clone() as _);
        // SAFETY: the operands are the accesses, and the token orders the member's work.
        unsafe {
            self.core.submit(call, &Operation::Collective { member, call: what, offsets }, accesses)
        }
    }
}

impl Communicator {
    /// The length of one rank's part of `len` elements.
    fn part_of(&self, len: usize) -> Outcome<usize> {
        let size = self.size();
        if !len.is_multiple_of(size) {
            return Err(invalid(
                "whole",
                format!("{len} elements do not divide among {size} ranks"),
            ));
        }
        Ok(len / size)
    }

    fn transfer(
        &self,
        send: Option<(usize, &Access)>,
        receive: Option<(usize, &Access)>,
    ) -> Outcome<Collective> {
        let message = |(peer, access): (usize, &Access)| {
            check_rank("peer", peer, self.size())
                .map(|peer| Message { peer, bytes: access.range.len() })
        };
        let halves = [send.map(message).transpose()?, receive.map(message).transpose()?];
        let [sent, received] = halves.map(|half| half.filter(|half| half.peer == self.rank()));
        if sent != received {
            let reason = format!(
                "rank {} is its own peer only in a `send_receive` of as many bytes to and from itself",
                self.rank()
            );
            return Err(invalid("peer", reason));
        }
        let [send, receive] = halves.map(|half| half.filter(|half| half.bytes > 0));
        Ok(Collective::Transfer { send, receive })
    }
}

fn reduce<T: Number>(reduction: Reduction, len: usize) -> Outcome<Reduce> {
    if matches!(T::KIND, NumberKind::I16 | NumberKind::U16) {
        return Err(unsupported("16-bit integers cannot be reduced, since NCCL has none"));
    }
    Ok(Reduce { reduction, kind: T::KIND, len })
}

pub(super) fn check_rank(argument: &'static str, rank: usize, size: usize) -> Outcome<usize> {
    if rank >= size {
        return Err(invalid(argument, format!("it is {rank}, but there are {size} ranks, from 0")));
    }
    Ok(rank)
}
