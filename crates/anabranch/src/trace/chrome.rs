//! Writes Chrome's trace event format: a process for each device, and a thread for each stream.

use std::collections::{BTreeMap, HashMap};
use std::fmt::{self, Display, Write as _};
use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use super::record::{Operation, Range, Sample, Source, Wait};
use super::session::Collected;
use crate::base::memory::Space;
use crate::order::{Rule, Stamp};

/// Writes one event, given its fields without the braces.
macro_rules! event {
    ($trace:expr, $($fields:tt)*) => {{
        let before = std::mem::replace(&mut $trace.separator, ",");
        write!($trace.out, "{before}\n{{{}}}", format_args!($($fields)*))
    }};
}

struct Trace<W: Write> {
    out: BufWriter<W>,
    separator: &'static str,
    /// The last number given to an arrow or a range.
    id: u64,
}

/// Each operation with its track, by device, timeline and number.
type Placed<'a> = HashMap<(usize, u32, u64), (Track, &'a Operation)>;

pub(super) fn write(writer: impl Write, all: &Collected) -> io::Result<()> {
    let mut trace = Trace { out: BufWriter::new(writer), separator: "", id: 0 };
    let Collected { limit, left_out, untimed, .. } = all;
    let cut = *left_out > 0;
    let facts = format!(r#""cut":{cut},"limit":{limit},"left_out":{left_out},"untimed":{untimed}"#);
    write!(trace.out, r#"{{"displayTimeUnit":"ns","otherData":{{{facts}}},"traceEvents":["#)?;

    let sources = all.traced.iter().map(|operation| &operation.source);
    let sources = sources.chain(all.samples.iter().map(|sample| &sample.source));
    let sources: BTreeMap<_, _> = sources.map(|source| (source.number, source)).collect();
    sources.values().try_for_each(|source| trace.device(source))?;

    // A timeline that is reused under another name gets another track.
    let mut streams = BTreeMap::<_, Vec<&Operation>>::new();
    for operation in &all.traced {
        let Operation { source, subject, .. } = &**operation;
        let key = (source.number, subject.stamp.timeline, &*subject.stream);
        streams.entry(key).or_default().push(operation);
    }
    let (mut placed, mut tracks) = (Placed::new(), Vec::new());
    // Viewers take a thread that has its process's number for the main one.
    let first = sources.keys().last().map_or(1, |pid| pid + 1);
    for (tid, (&(pid, timeline, name), operations)) in (first..).zip(&streams) {
        let track = Track { pid, tid };
        let name = if name.is_empty() { format!("stream {timeline}") } else { name.to_owned() };
        trace.stream(track, &name)?;
        trace.ranges_above(track, operations)?;
        trace.runs(track, &name, operations)?;
        for &operation in operations {
            trace.operation(track, operation)?;
            placed.insert((pid, timeline, operation.subject.stamp.number), (track, operation));
            tracks.push((track, operation));
        }
    }
    tracks
        .into_iter()
        .try_for_each(|(track, operation)| trace.arrows(track, operation, &placed))?;
    all.ended.iter().try_for_each(|(range, end)| trace.host_range(range, *end))?;
    all.samples.iter().try_for_each(|sample| trace.sample(sample))?;

    if cut {
        let ends = all.traced.iter().map(|operation| operation.end);
        let ts = Micros(ends.max().unwrap_or(0));
        let name = format!("trace cut at its limit of {limit}: {left_out} events left out");
        event!(trace, r#""ph":"i","s":"g","pid":0,"tid":0,"ts":{ts},"name":"{name}""#)?;
    }
    trace.out.write_all(b"\n]}\n")?;
    trace.out.flush()
}

impl<W: Write> Trace<W> {
    fn device(&mut self, Source { number, id, name }: &Source) -> io::Result<()> {
        let name = Text(&format!("{id} ({name})"));
        event!(self, r#""ph":"M","pid":{number},"name":"process_name","args":{{"name":{name}}}"#)
    }

    fn stream(&mut self, track: Track, name: &str) -> io::Result<()> {
        let name = Text(name);
        event!(self, r#""ph":"M",{track},"name":"thread_name","args":{{"name":{name}}}"#)
    }

    fn operation(&mut self, track: Track, operation: &Operation) -> io::Result<()> {
        let Operation { subject, start, end, .. } = operation;
        let mut args = format!(r#""at":{}"#, Text(&subject.location.to_string()));
        if !subject.waits.is_empty() {
            let describe = |wait: &Wait| match &wait.cause {
                Some((rule, array)) => format!("{array}: {}", reason(*rule)),
                None => EXPLICIT.to_owned(),
            };
            let waits: Vec<_> = subject.waits.iter().map(describe).collect();
            args += &format!(r#","waited for":{}"#, Text(&waits.join("; ")));
        }
        let category = if subject.only_orders { "order" } else { "operation" };
        self.slice(track, category, &subject.name, (*start, *end), &args)
    }

    /// Draws a range over each unbroken run of its operations, so the slices always nest.
    fn ranges_above(&mut self, track: Track, operations: &[&Operation]) -> io::Result<()> {
        let mut runs: Vec<(&Arc<Range>, u64, u64)> = Vec::new();
        let mut open: Vec<usize> = Vec::new();
        for Operation { ranges, start, end, .. } in operations {
            let same = |(run, range): &(&usize, &Arc<Range>)| Arc::ptr_eq(runs[**run].0, range);
            open.truncate(open.iter().zip(ranges).take_while(same).count());
            open.iter().for_each(|&run| runs[run].2 = *end);
            for range in &ranges[open.len()..] {
                open.push(runs.len());
                runs.push((range, *start, *end));
            }
        }
        runs.into_iter().try_for_each(|(range, start, end)| {
            self.slice(track, "range", &range.name, (start, end), "")
        })
    }

    /// Draws each run that an automatic graph replays when nothing is being timed. Runs and ranges need
    /// not nest, so the runs have a row of their own.
    fn runs(&mut self, track: Track, stream: &str, operations: &[&Operation]) -> io::Result<()> {
        let name = Text(&format!("runs of {stream}"));
        for run in operations.chunk_by(|a, b| a.subject.run == b.subject.run) {
            if let [first, _, _, .., last] = run
                && first.subject.run.is_some()
            {
                self.id += 1;
                let (pid, id, count) = (track.pid, self.id, run.len());
                let span =
                    format!(r#""pid":{pid},"id2":{{"local":"{id:#x}"}},"cat":"run","name":{name}"#);
                let args = format_args!(r#""args":{{"operations":{count}}}"#);
                event!(self, r#""ph":"b","ts":{},{span},{args}"#, Micros(first.start))?;
                event!(self, r#""ph":"e","ts":{},{span}"#, Micros(last.end))?;
            }
        }
        Ok(())
    }

    fn slice(
        &mut self,
        track: Track,
        category: &str,
        name: &str,
        (start, end): (u64, u64),
        args: &str,
    ) -> io::Result<()> {
        let time = format!(r#""ts":{},"dur":{}"#, Micros(start), Micros(end - start));
        let name = Text(name);
        event!(
            self,
            r#""ph":"X",{track},{time},"cat":"{category}","name":{name},"args":{{{args}}}"#
        )
    }

    /// One for each wait whose producer is in the trace.
    fn arrows(&mut self, track: Track, operation: &Operation, placed: &Placed) -> io::Result<()> {
        for Wait { producer: Stamp { timeline, number }, cause } in &operation.subject.waits {
            let Some(&(from, producer)) = placed.get(&(track.pid, *timeline, *number)) else {
                continue;
            };
            let (name, reason) = match cause {
                Some((rule, array)) => (Text(array), reason(*rule)),
                None => (Text(EXPLICIT), "explicit"),
            };
            self.id += 1;
            let arrow = format!(r#""id":{},"cat":"wait","name":{name}"#, self.id);
            let arrow = format!(r#"{arrow},"args":{{"reason":"{reason}"}}"#);
            // Rounding must not make an arrow point back in time, which viewers drop.
            let leaves = (producer.end - 1).min(operation.start).max(producer.start);
            let arrives = (leaves + 1).clamp(operation.start + 1, operation.end - 1);
            event!(self, r#""ph":"s",{from},"ts":{},{arrow}"#, Micros(leaves))?;
            event!(self, r#""ph":"f","bp":"e",{track},"ts":{},{arrow}"#, Micros(arrives))?;
        }
        Ok(())
    }

    fn host_range(&mut self, Range { source, name, start }: &Range, end: u64) -> io::Result<()> {
        self.id += 1;
        let (pid, id, name) = (source.number, self.id, Text(name));
        let range =
            format!(r#""pid":{pid},"id2":{{"local":"{id:#x}"}},"cat":"host","name":{name}"#);
        event!(self, r#""ph":"b","ts":{},{range}"#, Micros(*start))?;
        event!(self, r#""ph":"e","ts":{},{range}"#, Micros(end))
    }

    fn sample(&mut self, Sample { source, space, time, live, cached }: &Sample) -> io::Result<()> {
        let name = if *space == Space::Device { "device memory" } else { "pinned memory" };
        let (pid, ts) = (source.number, Micros(*time));
        let args = format_args!(r#""live":{live},"cached":{cached}"#);
        event!(self, r#""ph":"C","pid":{pid},"ts":{ts},"name":"{name}","args":{{{args}}}"#)
    }
}

const EXPLICIT: &str = "a fork, join or event";

fn reason(rule: Rule) -> &'static str {
    match rule {
        Rule::ReadAfterWrite => "read after write",
        Rule::WriteAfterRead => "write after read",
        Rule::WriteAfterWrite => "write after write",
        Rule::BlockReuse => "its memory was another array's",
        _ => "conflict",
    }
}

#[derive(Clone, Copy)]
struct Track {
    pid: usize,
    tid: usize,
}

impl Display for Track {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, r#""pid":{},"tid":{}"#, self.pid, self.tid)
    }
}

/// Nanoseconds, shown as microseconds.
struct Micros(u64);

impl Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

/// Shown as a JSON string.
struct Text<'a>(&'a str);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        self.0.chars().try_for_each(|c| match c {
            '"' | '\\' => write!(f, "\\{c}"),
            c if c.is_control() => write!(f, "\\u{:04x}", u32::from(c)),
            c => f.write_char(c),
        })?;
        f.write_char('"')
    }
}
