//! Memory that the driver is made to take for automatic graphs, before any stream has work.
//!
//! The driver takes about 100 KiB for each executable graph or stream from one pool of its own, and each
//! kernel's arguments from another. A pool that must grow waits for all streams, and meanwhile blocks the
//! calls of every thread. Neither pool ever shrinks.

use std::ptr::{from_ref, null};
use std::sync::Arc;

use parking_lot::Mutex;

use super::sys::Handle;
use super::sys::driver::KernelNodeParameters;
use super::{Context, Graph, Template};
use crate::backend::Chain;
use crate::base::error::Outcome;
use crate::base::grid::Grid;

/// The size of the argument of the kernel `ballast`.
const BALLAST: usize = 4000;
/// The ballast is this many graphs, each of the number of kernels below. Their arguments take about as much memory as
/// those of all the chains of a device will.
const BALLAST_GRAPHS: usize = 48;
const BALLAST_KERNELS: usize = 64;

/// Graphs that never run. Each keeps a place in the first pool from other code, until a chain needs it.
#[derive(Default)]
pub(super) struct Room(Mutex<Vec<Graph>>);

impl Room {
    /// Without the room graphs are still built, so a failure is only logged.
    pub fn new(context: &Arc<Context>) -> Self {
        let graphs = |count, template: Outcome<Template>| {
            let graphs = template.and_then(|one| (0..count).map(|_| one.instantiate()).collect());
            graphs
                .inspect_err(|cause| log::debug!("no room for graphs: {cause}"))
                .unwrap_or_default()
        };
        let room = Self(Mutex::new(graphs(Chain::MOST, template(context, false))));
        context
            .primary
            .has_room
            .call_once(|| drop(graphs(BALLAST_GRAPHS, template(context, true))));
        room
    }

    /// Frees a place for the graph or stream that is made next.
    pub fn give_up_one(&self) {
        let graph = self.0.lock().pop();
        drop(graph);
    }
}

fn template(context: &Arc<Context>, is_heavy: bool) -> Outcome<Template> {
    let (driver, template, kernels) =
        (context.enter()?, Template::empty(context)?, context.builtins()?);
    let (function, count) = match is_heavy {
        true => (&kernels.ballast, BALLAST_KERNELS),
        false => (&kernels.wait_for_flag, 1),
    };
    let argument = [0u8; BALLAST];
    let parameters = [from_ref(&argument).cast()];
    let kernel = KernelNodeParameters::new(function.raw, &Grid::new([1; 3], [1; 3]), &parameters);
    let mut last = None::<Handle>;
    for _ in 0..count {
        let (before, count) = last.as_ref().map_or((null(), 0), |last| (from_ref(last), 1));
        // SAFETY: the graph is this thread's alone and never runs, and either kernel's one argument fits.
        last = Some(Handle::new(|node| unsafe {
            driver.cuGraphAddKernelNode_v2(node, template.raw(), before, count, &kernel)
        })?);
    }
    Ok(template)
}
