//! Prints each report once, unless it is suppressed, and appends it to the file of reports.

use std::collections::BTreeSet;
use std::fmt::Write as _;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write as _;
use std::ops::Range;

use anabranch_emulator_settings::Kind;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::site::{Frame, Site};
use crate::core::SETTINGS;
use crate::core::memory::{Allocation, Space};
use crate::core::schedule::Operation;
use crate::core::streams::Label;

/// The most messages and places that are remembered. Past that, nothing more is printed.
const REMEMBERED: usize = 1 << 16;

/// Whether this is the first time that `key` is seen.
fn is_new(key: impl Hash) -> bool {
    static SEEN: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    let mut seen = SEEN.lock();
    seen.len() < REMEMBERED && seen.insert(hasher.finish())
}

fn print(text: &str) {
    let _ = std::io::stderr().write_all(text.as_bytes());
}

/// Prints a message that is no report, unless the same one has been printed before.
pub fn say(message: &str) {
    if is_new(message) {
        print(&format!("anabranch: {message}\n"));
    }
}

/// One of the accesses or calls that a report is about.
pub(super) struct Party<'a> {
    /// The kernel's name, the call's, or "the host".
    pub name: &'a str,
    /// What it does, such as "writes".
    pub verb: &'a str,
    /// The line in a kernel.
    pub place: Option<&'a str>,
    pub site: Option<&'a Site>,
    pub operation: Option<&'a Operation>,
}

pub(super) struct Report<'a> {
    pub kind: Kind,
    pub summary: String,
    pub parties: Vec<Party<'a>>,
    /// The allocation, and the offsets in it if they are known.
    pub memory: Option<(&'a Allocation, Option<Range<usize>>)>,
    /// What is missing, or what else to do about it.
    pub advice: String,
}

/// The name of a stream within a sentence.
pub(super) fn stream_name(label: &Label) -> String {
    match label {
        Label::Legacy(device) if SETTINGS.gpus > 1 => format!("device {device}'s default stream"),
        Label::Legacy(_) => "the default stream".into(),
        Label::PerThread(thread, device) if SETTINGS.gpus > 1 => {
            format!("thread {thread}'s default stream on device {device}")
        }
        Label::PerThread(thread, _) => format!("thread {thread}'s default stream"),
        Label::Created(number, _) => format!("stream {number}"),
        Label::Host => "no stream".into(),
    }
}

/// A report as it is being written in both forms.
#[derive(Default)]
struct Draft {
    text: String,
    /// All that a suppression can match.
    names: Vec<String>,
    /// The line of each party.
    places: BTreeSet<String>,
}

impl Draft {
    fn line(&mut self, indent: usize, line: std::fmt::Arguments) {
        let _ = writeln!(self.text, "{:indent$}{line}", "");
    }

    /// Writes the way to a site, and gives the same as JSON.
    fn stack(&mut self, indent: usize, lead: &str, frames: Vec<Frame>) -> Value {
        let mut stack = Vec::new();
        for Frame { function, place } in frames {
            let (indent, lead) =
                if stack.is_empty() { (indent, lead) } else { (indent + 4, "called from") };
            let within =
                if function.is_empty() { String::new() } else { format!(" in {function}") };
            self.line(indent, format_args!("{lead} {place}{within}"));
            stack.push(json!({ "place": place, "function": function }));
            self.names.extend([function, place]);
        }
        stack.into()
    }

    fn party(&mut self, kind: Kind, party: &Party) -> Value {
        let Party { name, verb, place, site, operation } = *party;
        let kernel = operation.and_then(|operation| operation.kernel.as_deref());
        let frames = site.map_or(Vec::new(), |site| site.frames(kernel));
        let place = place.or(frames.first().map(|frame| &*frame.place)).map(str::to_owned);
        // Two places that are both unknown need not be the same.
        self.places.extend(place.clone().or_else(|| site.map(Site::key)));
        self.names.extend(place.iter().cloned().chain([name.into()]));
        // The same two kernels can lack a wait at many launches, but a mistake within one is the same in all.
        if matches!(kind, Kind::Unordered | Kind::HostAccess | Kind::UseAfterFree) {
            self.places.extend(frames.first().map(|frame| frame.place.clone()));
        }
        let mut json = json!({ "name": name, "does": verb, "place": place });
        let launch = operation.and_then(|operation| operation.graph.as_deref());
        let title = format!("{}{name} {verb}", if kernel.is_some() { "kernel " } else { "" });
        json["stack"] = match party.place {
            None if !frames.is_empty() => self.stack(2, &format!("{title} at"), frames),
            _ => {
                self.line(
                    2,
                    format_args!("{title} at {}", party.place.unwrap_or("an unknown place")),
                );
                self.stack(
                    6,
                    if launch.is_some() { "put in a graph at" } else { "launched at" },
                    frames,
                )
            }
        };
        if let Some(launch) = launch {
            json["graph_launch"] = self.stack(6, "in a graph launched at", launch.frames(None));
        }
        if let Some(Operation { stream, device, .. }) = operation {
            let (name, mut created) = (stream_name(stream), String::new());
            if let Label::Created(_, site) = &**stream {
                created = format!(", created at {}", site.place());
                json["stream_created"] = site.place().into();
            }
            self.line(6, format_args!("in {name}{created}"));
            (json["stream"], json["device"]) = (name.into(), (*device).into());
        }
        json
    }

    fn memory(&mut self, allocation: &Allocation, offsets: Option<Range<usize>>) -> Value {
        let Allocation { address, bytes, device, ref site, ref space, .. } = *allocation;
        let mut kind = match space {
            Space::Device | Space::Pooled(_) | Space::Graph => "device memory".into(),
            Space::Pinned(_) | Space::Registered(_) => "pinned memory".into(),
            Space::Reserved(_) => "virtual memory".into(),
            Space::Managed => "managed memory".into(),
            Space::Variable(module) => {
                let variable = module.variables().find(|variable| variable.address == address);
                format!("the variable {}", anabranch_ptx::demangle(variable.map_or("", |v| v.name)))
            }
        };
        if SETTINGS.gpus > 1 && !allocation.is_host_visible() && allocation.mappings().is_none() {
            kind += &format!(" on device {device}");
        }
        let part = match &offsets {
            Some(one) if one.len() == 1 => format!("byte {} of ", one.start),
            Some(some) if some.len() < bytes => {
                format!("bytes {} to {} of ", some.start, some.end - 1)
            }
            _ => String::new(),
        };
        self.line(2, format_args!("memory: {part}{bytes} bytes of {kind}"));
        let is_variable = matches!(space, Space::Variable(_)) || site.call.starts_with("__");
        let frames = if is_variable { Vec::new() } else { site.frames(None) };
        let stack = self.stack(6, &format!("allocated by {} at", site.call), frames);
        let offsets = offsets.map(|offsets| [offsets.start, offsets.end]);
        json!({ "kind": kind, "address": address, "bytes": bytes, "offsets": offsets, "allocated": stack })
    }
}

impl Report<'_> {
    pub fn send(self) {
        let Self { kind, summary, parties, memory, advice } = self;
        // Looking places up is slow, so the same return addresses are turned away first.
        let raw: Vec<_> = parties.iter().map(|party| (party.place, party.site)).collect();
        if !SETTINGS.checks.has(kind.check()) || !is_new((kind, raw)) {
            return;
        }
        let mut draft = Draft::default();
        draft.line(0, format_args!("anabranch: {}: {summary}", kind.name()));
        let accesses: Vec<_> = parties.iter().map(|party| draft.party(kind, party)).collect();
        let memory = memory.map(|(allocation, offsets)| draft.memory(allocation, offsets));
        if !advice.is_empty() {
            draft.line(2, format_args!("{advice}"));
        }
        let names: Vec<_> = draft.names.iter().map(String::as_str).collect();
        if SETTINGS.suppressions.cover(kind, &names) || !is_new((kind, &draft.places)) {
            return;
        }
        if let Some(folder) = std::env::current_dir().ok().filter(|one| one.parent().is_some()) {
            draft.text = draft.text.replace(&format!(" {}/", folder.display()), " ");
        }
        print(&format!("{}\n", draft.text));
        let Some(path) = &SETTINGS.reports else { return };
        let line = json!({
            "kind": kind.name(),
            "check": kind.check().name(),
            "summary": summary,
            "accesses": accesses,
            "memory": memory,
            "advice": advice,
            "program": std::env::current_exe().unwrap_or_default().to_string_lossy(),
            "process": std::process::id(),
            "text": draft.text,
        });
        // One write to a file that is open for appending is not mixed with those of other processes.
        let file = std::fs::File::options().create(true).append(true).open(path);
        if let Err(error) = file.and_then(|mut file| file.write_all(format!("{line}\n").as_bytes()))
        {
            say(&format!("cannot add the report to {}: {error}", path.display()));
        }
    }
}
