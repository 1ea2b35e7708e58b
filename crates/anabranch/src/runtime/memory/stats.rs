//! The figures that a pool reports.

/// The state of one pool. All sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// Held by arrays and graphs, with each rounded up to 256 bytes.
    pub live: usize,
    /// Taken from the driver: what is live and what is cached.
    pub reserved: usize,
    /// The most that has been live at once.
    pub peak_live: usize,
    /// The most that has been reserved at once.
    pub peak_reserved: usize,
    /// The most that may be live. `reserved` may exceed it only to fill the last 2 MiB page.
    pub limit: usize,
    /// How many times the pool has taken memory from the driver.
    pub driver_allocations: u64,
    /// About what the driver needs for the device's [automatic graphs](crate::Stream::set_auto_graphs), beside
    /// the pool. It is at most 49 MiB, and 0 after [`trim`](crate::Device::trim). The CPU counts as a GPU would.
    pub auto_graphs: usize,
}

impl MemoryStats {
    /// Reserved, but not live.
    pub fn cached(&self) -> usize {
        self.reserved - self.live
    }

    /// How much more may be live.
    #[inline]
    pub(crate) fn headroom(&self) -> usize {
        self.limit.saturating_sub(self.live)
    }
}
