//! The profiler: its table and trace, and the variables that turn them on.

use std::time::Duration;

use anabranch::{Config, Device, Profile, Profiler, Timing};
use serde_json::{Value, json};

use crate::common::{
    self, Kernels, child, config, device, in_child, is_child, read, stall, streams,
};

/// A trace, as a viewer understands it.
struct Trace(Value);

impl Trace {
    fn of(profile: &Profile) -> Self {
        let mut json = Vec::new();
        profile.write_trace(&mut json).unwrap();
        Self(serde_json::from_slice(&json).unwrap())
    }

    fn events(&self, phase: &str) -> Vec<&Value> {
        self.0["traceEvents"].as_array().unwrap().iter().filter(|one| one["ph"] == phase).collect()
    }

    fn slices(&self, name: &str) -> Vec<&Value> {
        self.events("X").into_iter().filter(|slice| slice["name"] == name).collect()
    }

    fn stream(&self, event: &Value) -> &str {
        let track = self.events("M").into_iter().find(|track| same_track(track, event));
        track.unwrap()["args"]["name"].as_str().unwrap()
    }

    /// Each as `stream/operation -> stream/operation: name, reason`, sorted.
    fn arrows(&self) -> Vec<String> {
        let place = |end: &Value| {
            let under = |slice: &&Value| slice["cat"] != "range" && encloses(slice, end);
            let slices: Vec<_> = self.events("X").into_iter().filter(under).collect();
            assert_eq!(slices.len(), 1, "{end}");
            format!("{}/{}", self.stream(end), slices[0]["name"].as_str().unwrap())
        };
        let arrow = |from: &Value| {
            let to = self.events("f").into_iter().find(|to| to["id"] == from["id"]).unwrap();
            assert!(span(from).0 <= span(to).0);
            let [name, reason] = [&to["name"], &to["args"]["reason"]].map(|v| v.as_str().unwrap());
            format!("{} -> {}: {name}, {reason}", place(from), place(to))
        };
        let mut arrows: Vec<_> = self.events("s").into_iter().map(arrow).collect();
        arrows.sort();
        arrows
    }
}

fn same_track(a: &Value, b: &Value) -> bool {
    (&a["pid"], &a["tid"]) == (&b["pid"], &b["tid"])
}

/// In nanoseconds.
fn span(event: &Value) -> (u64, u64) {
    let [start, length] =
        ["ts", "dur"].map(|key| (event[key].as_f64().unwrap_or(0.0) * 1e3).round() as u64);
    (start, start + length)
}

fn encloses(outer: &Value, inner: &Value) -> bool {
    same_track(outer, inner) && span(outer).0 <= span(inner).0 && span(inner).1 <= span(outer).1
}

fn counts(rows: Vec<Timing>) -> Vec<String> {
    let mut counts: Vec<_> = rows.iter().map(|row| format!("{} {}", row.count, row.name)).collect();
    counts.sort();
    counts
}

#[test]
fn the_table_counts_what_was_issued_meanwhile_by_name() {
    let device = device();
    let (stream, kernels) = (device.streams().compute(), Kernels::load(&device));
    let (x, mut y) = (stream.full(64, 1).unwrap(), stream.zeros(64).unwrap());
    let profiler = device.profile().unwrap();
    let graph = device.capture(|s| s.add_scalar(&mut y, 1).and_then(|()| s.add_scalar(&mut y, 1)));
    for _ in 0..3 {
        stream.with_aux(|aux| kernels.plus(aux, &x, &mut y, 1)).unwrap();
    }
    stream.replay(&graph.unwrap()).unwrap();
    let profile = profiler.finish();
    assert_eq!(read(&stream, &y), [4; 64]);
    assert_eq!(counts(profile.operations()), ["1 replay", "3 plus"]);
    assert_eq!((profile.untimed(), profile.is_cut()), (0, false));
    let table = profile.to_string();
    let row = table.lines().find(|line| line.contains("plus")).unwrap();
    assert!(table.contains(&device.to_string()) && row.contains(" 3 "), "{table}");
}

#[test]
fn times_are_the_devices_and_leave_out_waits() {
    let device = device();
    let [a, b] = streams(&device);
    let mut x = a.zeros::<i32>(4).unwrap();
    let profiler = device.profile().unwrap();
    let held = stall(&a);
    a.fill(&mut x, 1).unwrap();
    b.add_scalar(&mut x, 1).unwrap();
    std::thread::sleep(Duration::from_millis(30));
    // Issued last, but run first.
    let free = device.streams().compute();
    free.full(4, 0_i32).and_then(|_| free.synchronize()).unwrap();
    held.open();
    let trace = Trace::of(&profiler.finish());
    let [stall, fill, add, full] =
        ["stall", "fill", "add_scalar", "full"].map(|name| span(trace.slices(name)[0]));
    // Events on two of a GPU's streams are comparable to about a microsecond.
    assert!(full.1 <= fill.0 && stall.1 <= fill.0 && fill.1 <= add.0 + 2000);
}

#[test]
fn each_wait_is_an_arrow_with_its_array() {
    let device = device();
    let [a, b, c] = streams(&device);
    let (a, b, c) = (a.named("a"), b.named("b"), c.named("c"));
    let (mut x, line) = (a.zeros::<i32>(4).unwrap().named("x"), line!() + 1);
    let mut y = a.zeros::<i32>(4).unwrap();
    device.synchronize().unwrap();

    let (profiler, before) = (device.profile().unwrap(), device.counters().waits);
    let held = stall(&a);
    a.fill(&mut x, 1).unwrap();
    b.copy(&x, &mut y).unwrap();
    a.add_scalar(&mut x, 1).unwrap();
    // The wait for `a` implies the one for `b`, which therefore has no arrow.
    c.copy(&x, &mut y).unwrap();
    b.zero(&mut y).unwrap();
    let _aux = b.aux().unwrap();
    held.open();
    let mut arrows = Trace::of(&profiler.finish()).arrows();

    assert_eq!(arrows.len() as u64, device.counters().waits - before);
    let unnamed = arrows.pop().unwrap();
    let start = format!("c/copy -> b/zero: array from `zeros` at {}:{line}:", file!());
    assert!(unnamed.starts_with(&start) && unnamed.ends_with("write after write"), "{unnamed}");
    let expected = [
        "a/add_scalar -> c/copy: x, read after write",
        "a/fill -> b/copy: x, read after write",
        "b/copy -> a/add_scalar: x, write after read",
        "b/zero -> auxiliary/aux: a fork, join or event, explicit",
    ];
    assert_eq!(arrows, expected);
}

#[test]
fn streams_have_tracks_and_names_stay_text() {
    let device = device();
    let (profiler, group) = (device.profile().unwrap(), device.streams());
    let odd = "a \"b\" \\ \n\u{1} 🌊";
    let mut x = group.upload().array_from(&[1]).unwrap();
    for name in [Some(odd), None, Some(&*"é".repeat(500))] {
        let stream = device.new_stream().unwrap();
        name.into_iter().for_each(|name| stream.set_name(name));
        stream.add_scalar(&mut x, 1).and_then(|()| stream.synchronize()).unwrap();
    }
    assert_eq!(read(&group.download(), &x), [4]);
    let trace = Trace::of(&profiler.finish());
    let mut slices = trace.events("X");
    slices.sort_by_key(|slice| span(slice));
    let names: Vec<_> = slices.iter().map(|slice| trace.stream(slice)).collect();
    assert_eq!(names, ["upload", odd, "stream 4", &"é".repeat(200), "download"]);
    assert!(slices[1]["args"]["at"].as_str().unwrap().starts_with(file!()));
}

#[test]
fn ranges_nest_over_this_threads_work() {
    let device = device();
    let stream = device.streams().compute();
    let mut x = stream.zeros::<i32>(4).unwrap();
    let profiler = device.profile().unwrap();
    for _ in 0..2 {
        let _step = device.range("step");
        stream.zero(&mut x).unwrap();
        let _inner = device.range("inner");
        stream.add_scalar(&mut x, 1).unwrap();
    }
    let other = device.range("other thread");
    std::thread::scope(|scope| drop(scope.spawn(|| stream.fill(&mut x, 2).unwrap())));
    drop(other);
    let profile = profiler.finish();

    assert_eq!(counts(profile.ranges()), ["1 other thread", "2 inner", "2 step"]);
    let rows = [profile.operations(), profile.ranges()].concat();
    let total = |name| rows.iter().find(|row| row.name == name).unwrap().total;
    assert_eq!(total("step"), total("zero") + total("add_scalar"));
    assert_eq!((total("inner"), total("other thread")), (total("add_scalar"), Duration::ZERO));
    let trace = Trace::of(&profile);
    let [step, inner, zero, add] =
        ["step", "inner", "zero", "add_scalar"].map(|name| trace.slices(name)[1]);
    assert!(encloses(step, zero) && encloses(step, inner) && encloses(inner, add));
    assert!(!encloses(inner, zero) && !encloses(step, trace.slices("zero")[0]));
    assert_eq!((trace.events("b").len(), trace.events("e").len()), (5, 5));
}

#[test]
fn ranges_are_bounded_in_depth_and_in_names() {
    let device = device();
    let profiler = device.profile().unwrap();
    (0..1500).for_each(|step| drop(device.range(&format!("step {step}"))));
    drop((0..100).map(|_| device.range("step 0")).collect::<Vec<_>>());
    let rows = counts(profiler.finish().ranges());
    assert_eq!(rows.len(), 1001);
    assert_eq!(rows[999..], ["33 step 0", "500 (others)"]);
}

#[test]
fn the_memory_counter_follows_the_pool() {
    let device = device();
    let stream = device.streams().compute();
    let first = stream.alloc::<u8>(1024).unwrap();
    let profiler = device.profile().unwrap();
    drop((stream.alloc::<u8>(4096).unwrap(), first));
    device.trim().unwrap();
    let trace = Trace::of(&profiler.finish());
    let samples = trace.events("C").into_iter().filter(|one| one["name"] == "device memory");
    let samples: Vec<_> = samples.map(|sample| &sample["args"]).collect();
    assert_eq!(
        samples.iter().map(|one| &one["live"]).collect::<Vec<_>>(),
        [1024, 5120, 1024, 0, 0]
    );
    assert!(samples[3]["cached"].as_u64() >= Some(5120) && samples[4]["cached"] == 0);
}

#[test]
fn a_trace_is_cut_at_its_limit_but_the_table_is_not() {
    let device = device();
    let stream = device.streams().compute();
    let mut x = stream.zeros::<i32>(1).unwrap();
    let mut profiler = Profiler::with_trace_limit(10);
    profiler.watch(&device).unwrap();
    (0..3000).for_each(|_| stream.add_scalar(&mut x, 1).unwrap());
    let profile = profiler.finish();
    assert_eq!(counts(profile.operations()), ["3000 add_scalar"]);
    let trace = Trace::of(&profile);
    assert!(profile.is_cut() && trace.events("X").len() == 10);
    let facts = json!({"cut": true, "limit": 10, "left_out": 2990, "untimed": 0});
    assert_eq!(trace.0["otherData"], facts);
    assert!(trace.events("i")[0]["name"].as_str().unwrap().contains("cut"));
}

#[test]
fn profilers_overlap_and_share_one_clock_across_devices() {
    let devices = [device(), device()];
    let work = |device: &Device| {
        device.streams().compute().zeros::<u8>(1).and_then(|_| device.synchronize()).unwrap();
        std::thread::sleep(Duration::from_millis(2));
    };
    let mut both = Profiler::new();
    [0, 1, 0].into_iter().for_each(|index| both.watch(&devices[index]).unwrap());
    work(&devices[0]);
    let brief = devices[1].profile().unwrap();
    work(&devices[1]);
    assert_eq!(counts(brief.finish().operations()), ["1 zeros"]);
    work(&devices[1]);
    work(&devices[0]);
    let trace = Trace::of(&both.finish());
    let mut slices = trace.events("X");
    slices.sort_by_key(|slice| span(slice));
    let on_first: Vec<_> = slices.iter().map(|slice| slice["pid"] == slices[0]["pid"]).collect();
    assert_eq!(on_first, [true, false, false, true]);
}

#[test]
fn operations_seconds_apart_keep_their_order() {
    let device = device();
    let [a, b] = streams(&device);
    let mut x = a.zeros::<i32>(1).unwrap();
    let profiler = device.profile().unwrap();
    b.zero(&mut x).unwrap();
    // Long enough for a GPU's times to be taken from a newer event, which the first one precedes.
    std::thread::sleep(Duration::from_millis(if device.is_gpu() { 1100 } else { 0 }));
    a.fill(&mut x, 1).and_then(|()| a.synchronize()).unwrap();
    b.add_scalar(&mut x, 1).unwrap();
    let trace = Trace::of(&profiler.finish());
    let [zero, fill, add] = ["zero", "fill", "add_scalar"].map(|name| span(trace.slices(name)[0]));
    let gap = if device.is_gpu() { 500_000_000 } else { 0 };
    assert!(zero.1 + gap <= fill.0 && fill.1 <= add.0, "{zero:?} {fill:?} {add:?}");
}

#[test]
fn a_failed_cpu_device_keeps_what_finished_before() {
    let device = common::cpu();
    let stream = device.streams().compute();
    let kernel = device.kernel::<(i32,)>("broken").cpu(|_| panic!("on purpose")).load().unwrap();
    let profiler = device.profile().unwrap();
    stream.zeros::<u8>(1).unwrap();
    // SAFETY: the kernel touches no memory.
    unsafe { stream.launch(&kernel, anabranch::Grid::for_len(1), (0,)) }.unwrap();
    let profile = profiler.finish();
    assert_eq!((counts(profile.operations()), profile.untimed()), (vec!["1 zeros".to_owned()], 1));
    assert!(device.synchronize().is_err());
}

#[test]
fn the_variables_profile_a_program_that_knows_nothing_of_them() {
    if is_child() {
        let global = Device::global().unwrap().streams();
        let mut x = global.upload().array_from(&[1]).unwrap();
        global.compute().add_scalar(&mut x, 1).unwrap();
        assert_eq!(read(&global.download(), &x), [2]);
        // One that ignores the environment, and closes before the exit.
        let mut settings = Config::default();
        settings.device = config().device;
        let stream = Device::open(settings).unwrap().streams().compute();
        assert_eq!(read(&stream, &stream.zeros::<i32>(1).unwrap()), [0]);
        drop(stream);
        // Unfinished work must neither hold up the exit nor go unmentioned.
        let cpu = common::cpu();
        std::mem::forget(cpu.streams().compute().stall().unwrap());
        std::process::exit(7);
    }
    let folder = tempfile::tempdir().unwrap();
    let mut command = child();
    command.env("ANABRANCH_PROFILE", "On").env("ANABRANCH_TRACE", folder.path().join("t %p.json"));
    let running = command.stderr(std::process::Stdio::piped()).spawn().unwrap();
    let path = folder.path().join(format!("t {}.json", running.id()));
    let output = running.wait_with_output().unwrap();
    let table = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(7), "{table}");
    let row = table.lines().find(|line| line.contains("to_vec")).unwrap();
    assert!(row.contains(" 2 ") && table.contains("not seen to finish: 1"), "{table}");

    let trace = Trace(serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap());
    assert_eq!(trace.events("X").len(), 5);
    assert_eq!(trace.stream(trace.slices("add_scalar")[0]), "compute");
    assert_ne!(trace.slices("zeros")[0]["pid"], trace.slices("add_scalar")[0]["pid"]);
}

#[test]
fn a_trace_that_the_variable_cuts_says_so() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.json");
    let variables = [("ANABRANCH_TRACE", path.to_str().unwrap()), ("ANABRANCH_TRACE_LIMIT", " 1")];
    let errors = in_child(&variables, || {
        let stream = device().streams().compute();
        read(&stream, &stream.zeros::<i32>(1).unwrap());
    });
    if let Some(errors) = errors {
        assert!(errors.contains("was cut") && !errors.contains("to_vec"), "{errors}");
    }
}

#[test]
fn a_bad_variable_stops_the_device_from_opening() {
    for variable in [
        ("ANABRANCH_PROFILE", "maybe"),
        ("ANABRANCH_TRACE", "/dev/null/trace.json"),
        ("ANABRANCH_TRACE_LIMIT", "-1"),
    ] {
        in_child(&[variable], || eprintln!("{}", Device::open(config()).unwrap_err()))
            .into_iter()
            .for_each(|error| {
                assert!(error.contains(&format!("{} is {:?}", variable.0, variable.1)))
            });
    }
}
