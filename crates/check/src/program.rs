//! Programs, as plain data.
//!
//! Steps name streams, arrays and graphs by slot. The [model](crate::model) leaves out any step that
//! makes no sense where it stands, so every list of steps is a program, and shrinking is deleting.

use std::fmt;
use std::ops::Range;

/// The first four are the device's compute, upload, download and device-to-device streams.
pub const STREAMS: usize = 8;
pub const ARRAYS: usize = 8;
pub const GRAPHS: usize = 3;

#[derive(Clone, Debug)]
pub struct Program {
    pub setup: Setup,
    /// Whether it gets a device that has run nothing yet.
    pub fresh: bool,
    /// If the setup is tight, the bytes that are left free in each pool.
    pub room: usize,
    pub steps: Vec<Step>,
}

/// The settings of the device that a program runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Setup {
    /// The pools are so full that new arrays must take blocks that are still in use.
    pub tight: bool,
    /// The copy streams are the compute stream, and an auxiliary stream is its primary.
    pub merged: bool,
    pub hostile: bool,
}

/// Some of the `u32`s of an array.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub array: usize,
    pub start: usize,
    pub len: usize,
}

impl Span {
    pub fn range(self) -> Range<usize> {
        self.start..self.start + self.len
    }
}

/// Where a step has a `base`, it writes `base`, `base + 1` and so on.
#[derive(Clone, Debug)]
pub enum Step {
    /// The first stream allocates it, and the second fills it.
    New {
        streams: [usize; 2],
        array: usize,
        len: usize,
        pinned: bool,
        base: Option<u32>,
    },
    Drop {
        array: usize,
    },
    Sequence {
        stream: usize,
        to: Span,
        base: u32,
    },
    Add {
        stream: usize,
        to: Span,
        value: u32,
    },
    Copy {
        stream: usize,
        from: Span,
        to: Span,
    },
    /// A copy by way of the end of a new array with `spare` more elements, which is dropped at once.
    Relay {
        streams: [usize; 2],
        from: Span,
        to: Span,
        spare: usize,
    },
    /// A kernel that idles for `micros`, then [mixes](crate::model::mix) two arrays into a third.
    Mix {
        stream: usize,
        from: [Span; 2],
        to: Span,
        micros: u32,
    },
    /// A host function.
    Reverse {
        stream: usize,
        to: Span,
    },
    Upload {
        stream: usize,
        to: Span,
        base: u32,
    },
    /// Unless it is `blocking`, its result is collected when the program has ended.
    Download {
        result: usize,
        stream: usize,
        from: Span,
        blocking: bool,
    },
    HostRead {
        result: usize,
        from: Span,
    },
    HostWrite {
        to: Span,
        base: u32,
    },
    Stall {
        stream: usize,
        micros: u32,
    },
    WaitFor {
        stream: usize,
        other: usize,
    },
    Synchronize {
        stream: usize,
    },
    /// Replaces a stream with an auxiliary one, which joins when it is replaced in its turn.
    Fork {
        stream: usize,
        primary: usize,
    },
    Renew {
        stream: usize,
    },
    Trim,
    Capture {
        graph: usize,
        shared_pool: bool,
        in_order: bool,
        body: Vec<Step>,
    },
    /// With a `rival`, another thread replays the graph on that stream at the same time.
    Replay {
        stream: usize,
        graph: usize,
        rival: Option<usize>,
    },
    DropGraph {
        graph: usize,
    },
    /// Threads that run at once, on the same streams. None writes what another uses.
    Threads(Vec<Vec<Step>>),
}

impl Step {
    /// The lists of steps directly inside this one.
    pub fn bodies(&self) -> &[Vec<Step>] {
        match self {
            Self::Capture { body, .. } => std::slice::from_ref(body),
            Self::Threads(bodies) => bodies,
            _ => &[],
        }
    }

    pub fn bodies_mut(&mut self) -> &mut [Vec<Step>] {
        match self {
            Self::Capture { body, .. } => std::slice::from_mut(body),
            Self::Threads(bodies) => bodies,
            _ => &mut [],
        }
    }
}

/// The number of steps, at any depth.
pub fn count(steps: &[Step]) -> usize {
    steps.len() + steps.iter().flat_map(Step::bodies).map(|body| count(body)).sum::<usize>()
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a{}[{:?}]", self.array, self.range())
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Setup { tight, merged, hostile } = self.setup;
        let notes = [
            (true, "s0 to s3 start as the device's standard streams".to_owned()),
            (merged, "they are merged".into()),
            (tight, format!("each pool has {} bytes free", self.room)),
            (self.fresh, "the device is new".into()),
            (hostile, "a CPU's schedule is hostile".into()),
        ];
        let notes: Vec<_> = notes.into_iter().filter(|note| note.0).map(|note| note.1).collect();
        write!(f, "// {}", notes.join("; "))?;
        self.steps.iter().try_for_each(|step| step.print(f, 0))
    }
}

impl Step {
    fn print(&self, f: &mut fmt::Formatter<'_>, indent: usize) -> fmt::Result {
        for body in self.bodies() {
            write!(f, "\n{:indent$}{} {{", "", self.heading())?;
            body.iter().try_for_each(|step| step.print(f, indent + 4))?;
            write!(f, "\n{:indent$}}}", "")?;
        }
        if self.bodies().is_empty() {
            write!(f, "\n{:indent$}{}", "", self.heading())
        } else {
            Ok(())
        }
    }

    fn heading(&self) -> String {
        match *self {
            Self::New { streams: [stream, filler], array, len, pinned, base } => {
                let make = if pinned { "device.pinned".into() } else { format!("s{stream}.alloc") };
                let fill = base.map(|base| format!("; s{filler}.sequence(&mut a{array}, {base})"));
                format!("a{array} = {make}({len}){}", fill.unwrap_or_default())
            }
            Self::Drop { array } => format!("drop(a{array})"),
            Self::Sequence { stream, to, base } => format!("s{stream}.sequence(&mut {to}, {base})"),
            Self::Add { stream, to, value } => format!("s{stream}.add_scalar(&mut {to}, {value})"),
            Self::Copy { stream, from, to } => format!("s{stream}.copy(&{from}, &mut {to})"),
            Self::Relay { streams: [first, second], from, to, spare } => format!(
                "t = s{first}.alloc({}); s{first}.copy(&{from}, &mut t[{spare}..]); \
                 s{second}.copy(&t[{spare}..], &mut {to}); drop(t)",
                from.len + spare
            ),
            Self::Mix { stream, from: [a, b], to, micros } => {
                format!("s{stream}.launch(mix after {micros} µs, &{a}, &{b}, &mut {to})")
            }
            Self::Reverse { stream, to } => format!("s{stream}.host_function(reverse, &mut {to})"),
            Self::Upload { stream, to, base } => format!("s{stream}.upload({base}.., &mut {to})"),
            Self::Download { result, stream, from, blocking } => {
                let call = if blocking { "download" } else { "to_vec" };
                format!("r{result} = s{stream}.{call}(&{from})")
            }
            Self::HostRead { result, from } => {
                format!("r{result} = a{}.read()[{:?}]", from.array, from.range())
            }
            Self::HostWrite { to, base } => {
                format!("a{}.write()[{:?}] = {base}..", to.array, to.range())
            }
            Self::Stall { stream, micros } => format!("s{stream}.launch(idle for {micros} µs)"),
            Self::WaitFor { stream, other } => format!("s{stream}.wait_for(s{other})"),
            Self::Synchronize { stream } => format!("s{stream}.synchronize()"),
            Self::Fork { stream, primary } => format!("s{stream} = s{primary}.aux()"),
            Self::Renew { stream } => format!("s{stream} = device.new_stream()"),
            Self::Trim => "device.trim()".into(),
            Self::Capture { graph, shared_pool, in_order, .. } => {
                format!("g{graph} = capture(shared pool: {shared_pool}, in order: {in_order})")
            }
            Self::Replay { stream, graph, rival } => {
                let rival =
                    rival.map(|other| format!(", while a thread calls s{other}.replay(g{graph})"));
                format!("s{stream}.replay(g{graph}){}", rival.unwrap_or_default())
            }
            Self::DropGraph { graph } => format!("drop(g{graph})"),
            Self::Threads(_) => "thread".into(),
        }
    }
}
