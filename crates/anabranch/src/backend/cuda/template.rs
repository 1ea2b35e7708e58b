//! The driver's graphs before they are made executable.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Context;
use super::sys::Handle;
use crate::base::error::Outcome;

/// Captured work, which can be made executable or become a node of another graph.
pub(crate) struct Template {
    pub(super) context: Arc<Context>,
    /// The driver's graph objects are not thread-safe.
    pub(super) raw: Mutex<Handle>,
}

impl Template {
    pub(super) fn empty(context: &Arc<Context>) -> Outcome<Self> {
        let driver = context.enter()?;
        // SAFETY: the call stores one handle.
        let raw = Handle::new(|graph| unsafe { driver.cuGraphCreate(graph, 0) })?;
        Ok(Self::own(context, raw))
    }

    /// Takes over a graph that nothing else has.
    pub(super) fn own(context: &Arc<Context>, raw: Handle) -> Self {
        Self { context: context.clone(), raw: Mutex::new(raw) }
    }

    /// For a caller that shares the template with no other thread.
    pub(super) fn raw(&self) -> Handle {
        *self.raw.lock()
    }
}

impl Drop for Template {
    fn drop(&mut self) {
        if let Ok(driver) = self.context.enter() {
            // SAFETY: the graph is ours alone, and what was made from it are copies.
            let _ = unsafe { driver.cuGraphDestroy(*self.raw.get_mut()) };
        }
    }
}
