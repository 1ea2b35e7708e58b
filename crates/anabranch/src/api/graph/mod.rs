//! Graphs: ordinary code, recorded once and replayed as one operation.

mod pool;

use std::fmt;

pub use pool::GraphPool;

use crate::api::device::Device;
use crate::api::stream::Stream;
use crate::base::error::Result;
use crate::runtime::{Program, record};

/// Recorded work, with the value `R` that its capture returned. See [`Device::capture`].
///
/// A graph keeps alive all the memory that it touches. It can be replayed on any stream of its
/// device, from any thread, and dropped while it runs.
pub struct Graph<R = ()> {
    program: Program,
    output: R,
}

/// Settings for [`Device::capture_with`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CaptureOptions {
    in_order: bool,
    pool: Option<GraphPool>,
}

impl CaptureOptions {
    /// The settings of [`Device::capture`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether each node follows the one written before it, whatever they read and write.
    pub fn in_order(self, in_order: bool) -> Self {
        Self { in_order, ..self }
    }

    /// Takes the graph's temporaries from a pool that other graphs share.
    pub fn pool(self, pool: &GraphPool) -> Self {
        Self { pool: Some(pool.clone()), ..self }
    }
}

impl Device {
    /// Records, without running it, the work that `body` issues to the stream that it is given and to
    /// that stream's forks, from any thread. Each node depends only on what it reads and writes, so
    /// independent work replays concurrently, even if it was all written on the one stream.
    ///
    /// A fork is an [auxiliary stream](Stream::aux), or a stream that has waited for a capturing stream
    /// or for one of its events. It records until the capture ends, and needs no join. Since all code
    /// shares the standard and numbered streams, other threads and other `rayon` jobs record on such a
    /// fork only through the handle that waited, or a clone of it.
    ///
    /// Work on any other stream runs as usual, and may itself wait or capture. If this thread issues
    /// it, two likely mistakes give [`OutsideCapture`](crate::ErrorKind::OutsideCapture):
    ///
    /// - That work and the capture use the same elements, and one of them writes. The later call fails.
    /// - The capture records nothing else. Then the capture fails.
    ///
    /// An array that is made and dropped inside is a temporary. One that is returned or stored holds
    /// its results after a replay. Uploads from slices repeat the values that they had here. Calls that
    /// would wait for recorded work fail with [`IllegalInCapture`](crate::ErrorKind::IllegalInCapture).
    /// After an error or a panic no recorded work has run, but a [resized](Stream::resize) array keeps
    /// its new length.
    ///
    /// ```
    /// let device = anabranch::Device::global()?;
    /// let stream = device.streams().compute();
    /// let mut x = stream.zeros::<i32>(3)?;
    /// let graph = device.capture(|s| {
    ///     let mut y = s.duplicate(&x)?;
    ///     s.add_scalar(&mut y, 1)?;
    ///     Ok(y)
    /// })?;
    /// stream.upload(&[10, 20, 30], &mut x)?;
    /// stream.replay(&graph)?;
    /// assert_eq!(stream.to_vec(graph.output())?.wait()?, [11, 21, 31]);
    /// # Ok::<(), anabranch::Error>(())
    /// ```
    #[track_caller]
    pub fn capture<R>(&self, body: impl FnOnce(&Stream) -> Result<R>) -> Result<Graph<R>> {
        self.capture_with(CaptureOptions::new(), body)
    }

    /// Like [`capture`](Self::capture), with settings.
    #[track_caller]
    pub fn capture_with<R>(
        &self,
        options: CaptureOptions,
        body: impl FnOnce(&Stream) -> Result<R>,
    ) -> Result<Graph<R>> {
        let pool = options.pool.unwrap_or_else(|| self.graph_pool());
        let (output, tape) = self.enter("capture", |_| {
            self.core.check_owns("graph pool", pool.0.device())?;
            record(&pool.0, |core| body(&Stream { core }))
        })?;
        let output = output?;
        let program = self.enter("capture", |call| {
            tape.check_not_missed()?;
            Program::new(call, tape, pool.0, options.in_order)
        })?;
        Ok(Graph { program, output })
    }
}

impl<R> Graph<R> {
    /// What the capture returned.
    pub fn output(&self) -> &R {
        &self.output
    }

    /// What the capture returned, to write to its arrays.
    pub fn output_mut(&mut self) -> &mut R {
        &mut self.output
    }

    /// Separates the graph from what its capture returned.
    pub fn into_parts(self) -> (Graph, R) {
        (Graph { program: self.program, output: () }, self.output)
    }

    /// The device that the graph runs on.
    pub fn device(&self) -> &Device {
        Device::from_ref(self.program.arena().device())
    }

    /// The name of each node's operation, in the order in which they were written.
    pub fn nodes(&self) -> impl ExactSizeIterator<Item = &str> {
        self.program.steps().map(|(name, _)| name)
    }

    /// Each edge, as the places in [`nodes`](Self::nodes) of the earlier node and the later one.
    pub fn edges(&self) -> impl Iterator<Item = (usize, usize)> {
        self.program.edges()
    }

    /// The memory that the graph's temporaries need from its pool, with the scratch memory and
    /// workspace of its [foreign](Stream::foreign) code.
    pub fn temporary_bytes(&self) -> usize {
        self.program.temporary_bytes()
    }

    /// The nodes and edges in Graphviz's DOT language.
    pub fn to_dot(&self) -> String {
        let quote = |text: &str| {
            text.replace('\\', r"\\")
                .replace('"', "\\\"")
                .replace('&', "&amp;")
                .replace(char::is_control, " ")
        };
        let nodes = self.program.steps().enumerate().map(|(index, (name, location))| {
            let (name, place) = (quote(name), quote(&location.to_string()));
            format!("  n{index} [label=\"{name}\", tooltip=\"{place}\"];\n")
        });
        let edges = self.edges().map(|(from, to)| format!("  n{from} -> n{to};\n"));
        format!("digraph {{\n{}}}\n", nodes.chain(edges).collect::<String>())
    }
}

impl<R> fmt::Debug for Graph<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({} nodes on {})", self.nodes().len(), self.device())
    }
}

impl Stream {
    /// Runs a graph, as one operation that reads and writes all that its nodes do. In a capture, its
    /// nodes become part of the new graph.
    #[track_caller]
    pub fn replay<R>(&self, graph: &Graph<R>) -> Result<()> {
        self.enter("replay", |call| graph.program.replay(call, &self.core)).map_err(|error| {
            let node = graph.program.failed_step(error.kind());
            error.in_node(node)
        })
    }
}
