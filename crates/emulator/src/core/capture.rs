//! Stream capture, which turns the calls on some streams into the nodes of a graph.

use std::cell::Cell;
use std::thread::ThreadId;

use super::error::{require, valid};
use super::events::Point;
use super::graph::Action;
use super::streams::Stream;
use super::{Error, Handle, Result, State, new_handle};

/// Whose unsafe calls, such as `cudaMalloc`, a capture forbids.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Those of every thread that is itself in this mode.
    Global,
    /// Those of the thread that began it.
    ThreadLocal,
    /// Nobody's.
    Relaxed,
}

thread_local! {
    /// Which captures can forbid this thread's unsafe calls.
    pub static THREAD_MODE: Cell<Mode> = const { Cell::new(Mode::Global) };
    static THREAD: ThreadId = std::thread::current().id();
}

fn this_thread() -> ThreadId {
    THREAD.with(|id| *id)
}

pub(super) struct Capture {
    graph: Handle,
    /// Whether the graph was made for this capture, and so goes if the capture fails.
    owns_graph: bool,
    /// The stream that began it is first.
    streams: Vec<Handle>,
    /// The nodes that it has added.
    nodes: Vec<Handle>,
    mode: Mode,
    thread: ThreadId,
    is_spoiled: bool,
}

/// A stream's part in a capture.
pub(super) struct Member {
    capture: Handle,
    /// The nodes that the stream's next one will depend on.
    tail: Vec<Handle>,
}

/// What a program can ask about a stream's capture.
pub struct Progress<'a> {
    /// It is unique in the process.
    pub id: Handle,
    /// The graph so far.
    pub graph: Handle,
    /// Whether a forbidden call has invalidated it.
    pub is_spoiled: bool,
    /// The nodes that the stream's next one will depend on.
    pub tail: &'a [Handle],
}

impl State {
    /// Begins to capture into a new graph, or into the given one after some of its nodes.
    pub fn begin_capture(
        &mut self,
        stream: Handle,
        mode: Mode,
        into: Option<(Handle, Vec<Handle>)>,
    ) -> Result {
        let stream = self.resolve(stream)?;
        require(!self.is_legacy(stream), Error::StreamCaptureUnsupported)?;
        require(self.streams[&stream].capture.is_none(), Error::IllegalState)?;
        let owns_graph = into.is_none();
        let (graph, tail) = into.unwrap_or_else(|| (self.graphs.create(), Vec::new()));
        self.graphs.check_nodes(graph, &tail)?;
        let (capture, thread, streams, nodes) = (new_handle(), this_thread(), vec![stream], vec![]);
        let new = Capture { graph, owns_graph, streams, nodes, mode, thread, is_spoiled: false };
        self.captures.insert(capture, new);
        self.stream(stream)?.capture = Some(Member { capture, tail });
        Ok(())
    }

    /// Ends the capture that a stream began, and gives its graph.
    pub fn end_capture(&mut self, stream: Handle) -> Result<Handle> {
        let stream = self.resolve(stream)?;
        let member = self.streams[&stream].capture.as_ref().ok_or(Error::IllegalState)?;
        let (handle, capture) = (member.capture, &self.captures[&member.capture]);
        if capture.streams[0] != stream {
            return self.spoil(handle, Error::StreamCaptureUnmatched);
        }
        let graph = capture.graph;
        let is_joined = |stream: &Handle| {
            let tail = self.streams[stream].capture.iter().flat_map(|one| &one.tail);
            let own: Vec<_> = tail.filter(|node| capture.nodes.contains(node)).copied().collect();
            self.graphs.all_lead_to(graph, &own, &member.tail)
        };
        let outcome = if capture.mode != Mode::Relaxed && capture.thread != this_thread() {
            Err(Error::StreamCaptureWrongThread)
        } else if capture.is_spoiled {
            Err(Error::StreamCaptureInvalidated)
        } else {
            require(capture.streams[1..].iter().all(is_joined), Error::StreamCaptureUnjoined)
        };
        self.close_capture(handle, outcome.is_ok());
        outcome.map(|()| graph)
    }

    fn close_capture(&mut self, handle: Handle, has_succeeded: bool) {
        let Some(capture) = self.captures.remove(&handle) else { return };
        for stream in &capture.streams {
            self.streams.entry(*stream).and_modify(|stream| stream.capture = None);
        }
        if capture.owns_graph && !has_succeeded {
            let _ = self.graphs.destroy(capture.graph);
        }
    }

    /// Takes a stream that is being destroyed out of its capture. If it began that, the capture is abandoned.
    pub(super) fn leave_capture(&mut self, stream: Handle) {
        let member = self.streams.get_mut(&stream).and_then(|stream| stream.capture.take());
        let Some(Member { capture: handle, .. }) = member else { return };
        match self.captures.get_mut(&handle) {
            Some(capture) if capture.streams[0] != stream => {
                capture.streams.retain(|&one| one != stream);
            }
            _ => self.close_capture(handle, false),
        }
    }

    pub(super) fn is_legacy(&self, stream: Handle) -> bool {
        self.contexts[&self.streams[&stream].context].legacy == stream
    }

    /// Invalidates a capture, and fails with `error`.
    pub(super) fn spoil<T>(&mut self, capture: Handle, error: Error) -> Result<T> {
        self.captures.entry(capture).and_modify(|capture| capture.is_spoiled = true);
        Err(error)
    }

    /// Does the same for the capture of a resolved stream.
    pub(super) fn spoil_stream(&mut self, stream: Handle, error: Error) -> Result {
        let capture = self.streams[&stream].capture.as_ref().map_or(0, |member| member.capture);
        self.spoil(capture, error)
    }

    /// The captures that have a stream of some kind.
    fn captures_with(&self, is_chosen: impl Fn(&Stream) -> bool) -> Vec<Handle> {
        let has = |one: &Capture| one.streams.iter().any(|one| is_chosen(&self.streams[one]));
        self.captures.iter().filter(|entry| has(entry.1)).map(|entry| *entry.0).collect()
    }

    /// The captures that a use of a resolved stream would join implicitly, if it is a legacy stream.
    fn implicit_captures(&self, stream: Handle) -> Vec<Handle> {
        let (context, is_legacy) = (self.streams[&stream].context, self.is_legacy(stream));
        self.captures_with(|other| is_legacy && other.is_blocking && other.context == context)
    }

    fn spoil_all(&mut self, captures: Vec<Handle>, error: Error) -> Result {
        captures.iter().for_each(|&capture| _ = self.spoil::<()>(capture, error));
        require(captures.is_empty(), error)
    }

    /// Whether work for a resolved stream is to be captured. It fails if the stream can take no work.
    pub(super) fn is_capturing(&mut self, stream: Handle) -> Result<bool> {
        self.spoil_all(self.implicit_captures(stream), Error::StreamCaptureImplicit)?;
        let Some(member) = &self.streams[&stream].capture else { return Ok(false) };
        require(!self.captures[&member.capture].is_spoiled, Error::StreamCaptureInvalidated)?;
        Ok(true)
    }

    /// Fails, and invalidates the capture, if the stream is capturing.
    pub fn forbid_capture(&mut self, stream: Handle) -> Result {
        let stream = self.resolve(stream)?;
        match self.is_capturing(stream)? {
            true => self.spoil_stream(stream, Error::StreamCaptureUnsupported),
            false => Ok(()),
        }
    }

    /// Does the same for all the streams of a context. Those of its green contexts are left alone.
    pub(super) fn forbid_captures_in(&mut self, context: Handle) -> Result {
        let captures = self.captures_with(|stream| stream.context == context);
        self.spoil_all(captures, Error::StreamCaptureUnsupported)
    }

    /// Does the same for the captures whose modes forbid the calling thread's unsafe calls.
    pub fn check_unsafe_call(&mut self) -> Result {
        let forbids = |capture: &Capture| match (THREAD_MODE.get(), capture.mode) {
            (Mode::Relaxed, _) | (_, Mode::Relaxed) => false,
            (Mode::Global, Mode::Global) => true,
            _ => capture.thread == this_thread(),
        };
        let captures = self.captures.iter().filter(|entry| forbids(entry.1));
        self.spoil_all(captures.map(|entry| *entry.0).collect(), Error::StreamCaptureUnsupported)
    }

    fn member(&mut self, stream: Handle) -> Result<(&mut Member, &mut Capture)> {
        let member = self.streams.get_mut(&stream).and_then(|stream| stream.capture.as_mut());
        let member = member.ok_or(Error::IllegalState)?;
        let capture = self.captures.get_mut(&member.capture).ok_or(Error::IllegalState)?;
        Ok((member, capture))
    }

    /// Adds a node for a resolved stream that is capturing.
    pub(super) fn capture(&mut self, stream: Handle, action: Action) -> Result {
        let Stream { device, context, .. } = self.streams[&stream];
        let (member, capture) = self.member(stream)?;
        let (graph, tail) = (capture.graph, member.tail.clone());
        let node = self.graphs.add(graph, &tail, action, device)?;
        self.graphs.node(node)?.context = context;
        let (member, capture) = self.member(stream)?;
        member.tail = vec![node];
        capture.nodes.push(node);
        Ok(())
    }

    /// What an event holds when it is recorded in such a stream.
    pub(super) fn captured_point(&mut self, stream: Handle) -> Result<Point> {
        self.member(stream).map(|(member, _)| Point::Captured(member.capture, member.tail.clone()))
    }

    /// Makes a resolved stream wait for some nodes of a capture, which it joins if need be.
    pub(super) fn join_capture(
        &mut self,
        stream: Handle,
        capture: Handle,
        nodes: Vec<Handle>,
    ) -> Result {
        valid(self.captures.contains_key(&capture))?;
        if self.is_legacy(stream) {
            return self.spoil(capture, Error::StreamCaptureImplicit);
        }
        let member = &mut self.stream(stream)?.capture;
        if member.get_or_insert(Member { capture, tail: Vec::new() }).capture != capture {
            let _ = self.spoil::<()>(capture, Error::StreamCaptureMerge);
            return self.spoil_stream(stream, Error::StreamCaptureMerge);
        }
        let streams = &mut self.member(stream)?.1.streams;
        streams.extend((!streams.contains(&stream)).then_some(stream));
        self.extend_tail(stream, &nodes, false)
    }

    /// Adds to the nodes that a capturing stream's next one will depend on, or replaces them.
    pub fn extend_tail(&mut self, stream: Handle, nodes: &[Handle], replaces: bool) -> Result {
        let stream = self.resolve(stream)?;
        let graph = self.member(stream)?.1.graph;
        self.graphs.check_nodes(graph, nodes)?;
        let tail = &mut self.member(stream)?.0.tail;
        tail.retain(|node| !replaces && !nodes.contains(node));
        tail.extend(nodes);
        Ok(())
    }

    /// Describes a stream's capture, if it has one. Asking invalidates nothing.
    pub fn capture_progress(&mut self, stream: Handle) -> Result<Option<Progress<'_>>> {
        let stream = self.resolve(stream)?;
        require(self.implicit_captures(stream).is_empty(), Error::StreamCaptureImplicit)?;
        Ok(self.streams[&stream].capture.as_ref().map(|Member { capture: id, tail }| {
            let Capture { graph, is_spoiled, .. } = self.captures[id];
            Progress { id: *id, graph, is_spoiled, tail }
        }))
    }
}
