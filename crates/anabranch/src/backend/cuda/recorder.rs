//! Turns what code enqueues into a graph, without disturbing other CUDA code.
//!
//! While a stream is being captured, a wait for its whole context fails, spoils the capture, and can crash
//! the driver. Other code may make that call at any time. So the stream that is captured belongs to a green
//! context, and the nodes are given to the primary one afterwards, where they run at full speed.

use std::ffi::{c_int, c_uint};
use std::ptr::null_mut;
use std::sync::Arc;

use smallvec::SmallVec;

use super::entered::Entered;
use super::primary::{Green, Home, Recorder};
use super::properties::HOPPER;
use super::sys::Handle;
use super::sys::driver::*;
use super::{Context, Queue, Template};
use crate::backend::{self, Either};
use crate::base::error::{ErrorKind, Outcome, unsupported};

/// Where work is recorded.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Place {
    /// In the green context. It is an error if there is none.
    Green,
    /// The same, for an automatic graph. This waits for no stream.
    ForChain,
    /// In the primary context, which only a user's own capture may do.
    Primary,
}

/// All that a patch must keep of a recorded node: the driver takes a new kernel without complaint, but
/// launches it in the old one's clusters.
#[derive(Default, PartialEq)]
pub(super) struct Identity {
    kind: c_int,
    function: Option<Handle>,
    grid: ([c_uint; 3], [c_uint; 3], c_uint),
    cluster: [c_uint; 3],
}

pub(super) type Identities = SmallVec<[Identity; 2]>;

impl Recorder {
    fn lend<R>(
        &mut self,
        context: &Arc<Context>,
        home: &'static Home,
        body: impl FnOnce(&backend::Queue) -> R,
    ) -> R {
        let mut queue = Queue::around(context, home, self.stream, true);
        std::mem::swap(queue.handles.get_mut(), &mut self.handles);
        let mut queue = backend::Queue(Either::Cuda(queue));
        let result = body(&queue);
        if let Either::Cuda(queue) = &mut queue.0 {
            std::mem::swap(queue.handles.get_mut(), &mut self.handles);
        }
        result
    }
}

impl Context {
    /// Whether work that could not be recorded in the green context may succeed in the primary one.
    pub(super) fn may_be_due_to_green(&self, cause: &ErrorKind) -> bool {
        matches!(cause, ErrorKind::Driver { .. }) && !self.may_lack_memory(cause)
    }

    /// The best place for a user's capture.
    pub fn place_for_capture(&self) -> Place {
        self.green.map_or(Place::Primary, |_| Place::Green)
    }

    /// Lends `enqueue` a queue, and keeps what it puts there instead of running it. It must not panic.
    pub fn record(
        self: &Arc<Self>,
        place: Place,
        enqueue: impl FnOnce(&backend::Queue) -> Outcome,
    ) -> Outcome<Template> {
        self.record_and_identify(place, enqueue).map(|(template, _)| template)
    }

    /// Like [`record`](Self::record), and also tells what the nodes are, unless they were made in the
    /// primary context.
    pub(super) fn record_and_identify(
        self: &Arc<Self>,
        place: Place,
        enqueue: impl FnOnce(&backend::Queue) -> Outcome,
    ) -> Outcome<(Template, Identities)> {
        let driver = self.enter()?;
        let capture = |queue: &backend::Queue| queue.0.cuda()?.capture(|| enqueue(queue));
        let with_idle_recorder = |home: &'static Home, capture| {
            let idle = home.recorders.lock().pop();
            let mut recorder = idle.map_or_else(|| Recorder::new(&driver, home), Ok)?;
            let template = recorder.lend(self, home, capture);
            home.recorders.lock().push(recorder);
            template
        };
        if place == Place::Primary {
            return Ok((with_idle_recorder(&self.primary.home, capture)?, Identities::new()));
        }
        let green = self.green.ok_or_else(|| unsupported("the driver has no green contexts"))?;
        let template = match place {
            Place::ForChain => green.for_chains.lock().lend(self, &green.home, capture)?,
            _ => with_idle_recorder(&green.home, capture)?,
        };
        let give = |&node: &Handle| self.give_to_primary(&driver, node, green);
        let identities = nodes(&driver, &template)?.iter().map(give).collect::<Outcome<_>>()?;
        Ok((template, identities))
    }

    /// Gives the recorder of automatic graphs its handle of cuDNN, which may wait for all streams.
    pub(super) fn prepare_chains_for_cudnn(self: &Arc<Self>) -> Outcome {
        let Some(Green { home, for_chains }) = self.green else { return Ok(()) };
        let _primary = self.enter()?;
        for_chains.lock().lend(self, home, |queue| {
            let queue = queue.0.cuda()?;
            queue.handles.lock().cudnn(queue).map(drop)
        })
    }

    /// A node that stays in the green context gives the same result, but takes about 4 µs longer.
    fn give_to_primary(&self, driver: &Entered, node: Handle, green: &Green) -> Outcome<Identity> {
        let (mut identity, primary) = (Identity::default(), self.raw);
        // SAFETY: the node's graph is this thread's alone. Each getter stores one value of the type given,
        // and each setter gets that value back with another context.
        unsafe {
            driver.cuGraphNodeGetType(node, &mut identity.kind)?;
            let mut general = NodeParameters::new(identity.kind);
            match identity.kind {
                CU_GRAPH_NODE_TYPE_KERNEL => {
                    let (mut kernel, mut cluster) = (KernelNodeParameters::EMPTY, [0; _]);
                    driver.cuGraphKernelNodeGetParams_v2(node, &mut kernel)?;
                    if self.properties.capability >= HOPPER {
                        let attribute = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
                        driver.cuGraphKernelNodeGetAttribute(node, attribute, &mut cluster)?;
                    }
                    identity.function = Some(kernel.function);
                    identity.grid = (kernel.blocks, kernel.threads, kernel.shared_bytes);
                    identity.cluster = [cluster[0], cluster[1], cluster[2]];
                    // Foreign code may have forked to a stream of any context.
                    if kernel.context == green.home.raw {
                        // The driver heeds the context only for a kernel that is not named by its function.
                        if kernel.kernel != Handle::NULL {
                            kernel.function = Handle::NULL;
                        }
                        kernel.context = primary;
                        driver.cuGraphKernelNodeSetParams_v2(node, &kernel)?;
                    }
                }
                CU_GRAPH_NODE_TYPE_MEMSET => {
                    driver.cuGraphMemsetNodeGetParams(node, general.memset(primary))?;
                    driver.cuGraphNodeSetParams(node, &mut general)?;
                }
                CU_GRAPH_NODE_TYPE_MEMCPY => {
                    driver.cuGraphMemcpyNodeGetParams(node, general.memcpy(primary))?;
                    driver.cuGraphNodeSetParams(node, &mut general)?;
                }
                _ => {}
            }
        }
        Ok(identity)
    }
}

fn nodes(driver: &Entered, template: &Template) -> Outcome<SmallVec<[Handle; 4]>> {
    let (graph, mut count) = (template.raw(), 0);
    // SAFETY: the graph is this thread's alone, and the list has room for as many nodes as it has.
    unsafe {
        driver.cuGraphGetNodes(graph, null_mut(), &mut count)?;
        let mut nodes = SmallVec::from_elem(Handle::NULL, count);
        if count > 0 {
            driver.cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count)?;
        }
        Ok(nodes)
    }
}

impl Queue {
    fn capture(&self, enqueue: impl FnOnce() -> Outcome) -> Outcome<Template> {
        let driver = self.context.enter()?;
        // SAFETY: the stream is alive. The other modes would forbid allocation, one on every thread.
        unsafe { driver.cuStreamBeginCapture_v2(self.raw, CU_STREAM_CAPTURE_MODE_RELAXED)? };
        let enqueued = enqueue();
        // SAFETY: the stream is capturing, and the call stores one handle.
        let raw = Handle::new(|graph| unsafe { driver.cuStreamEndCapture(self.raw, graph) });
        let template = raw.map(|raw| Template::own(&self.context, raw));
        enqueued.and_then(|()| Ok(template?))
    }
}
