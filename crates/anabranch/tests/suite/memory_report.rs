//! The report of live arrays.

use anabranch::{Device, ErrorKind, MemoryLimit, MemoryReport, Resize};

use crate::common::{MIB, device, device_with, in_child};

fn tracking() -> Device {
    device_with(|config| {
        config.track_arrays = true;
        config.memory_limit = MemoryLimit::Bytes(16 * MIB);
    })
}

fn rows(report: &MemoryReport) -> Vec<(usize, usize, Option<&str>, &str, u32)> {
    let rows = report.arrays().iter().inspect(|row| assert_eq!(row.location.file(), file!()));
    rows.map(|row| (row.count, row.bytes, row.name.as_deref(), row.operation, row.location.line()))
        .collect()
}

#[test]
fn lists_live_arrays_by_the_memory_that_they_hold() {
    let device = tracking();
    let (stream, line) = (device.streams().compute(), line!());
    let mut weights = stream.zeros::<f32>(100).unwrap().named("weights");
    let many: Vec<_> = (0..5).map(|_| stream.alloc::<u8>(90).unwrap()).collect();
    let _pinned = device.pinned::<u16>(3).unwrap().named("staging");
    drop(stream.alloc::<u8>(MIB).unwrap());
    assert_eq!(
        rows(&device.memory_report().unwrap()),
        [(5, 90, None, "alloc", line + 2), (1, 400, Some("weights"), "zeros", line + 1)]
    );
    let pinned = device.pinned_memory_report().unwrap();
    assert_eq!(rows(&pinned), [(1, 6, Some("staging"), "pinned", line + 3)]);

    drop(many);
    let line = stream.resize(&mut weights, 2, Resize::Kept).map(|()| line!()).unwrap();
    assert_eq!(rows(&device.memory_report().unwrap()), [(1, 8, Some("weights"), "resize", line)]);
}

#[test]
fn a_graph_holds_its_results_and_its_temporaries() {
    let device = tracking();
    let line = line!();
    let graph = device.capture(|s| Ok(s.duplicate(&s.zeros::<u8>(100)?)?.named("result")));
    let graph = graph.unwrap();
    let temporaries = (1, graph.temporary_bytes(), None, "capture", line + 1);
    let result = (1, 100, Some("result"), "duplicate", line + 1);
    let report = device.memory_report().unwrap();
    assert!(
        report.arrays().len() == 2
            && [temporaries, result].iter().all(|row| rows(&report).contains(row))
    );
    drop(graph);
    assert_eq!(device.memory_report().unwrap().to_string(), "no live arrays");
}

#[test]
fn running_out_of_memory_names_the_largest_arrays() {
    let device = tracking();
    let stream = device.streams().compute();
    let _cache = stream.alloc::<u8>(12 * MIB).unwrap().named("cache");
    let _small: Vec<_> = (1..=12).map(|len| stream.alloc::<u8>(len).unwrap()).collect();
    let error = stream.alloc::<u8>(8 * MIB).unwrap_err();
    let ErrorKind::OutOfMemory { arrays: Some(report), .. } = error.kind() else {
        panic!("{error}")
    };
    assert_eq!(report, &device.memory_report().unwrap());
    let message = error.to_string();
    let lines: Vec<_> = message.lines().map(str::trim).collect();
    let largest = format!("12.0 MiB  \"cache\", made by `alloc` at {}", file!());
    assert!(lines[1].starts_with(&largest), "{message}");
    assert_eq!(lines[11..], ["6 B  3 more"]);
}

#[test]
fn tracking_is_off_unless_asked_for() {
    let variable = [("ANABRANCH_TRACK_ARRAYS", "1")];
    if in_child(&variable, || assert_eq!(device().memory_report().unwrap().arrays(), [])).is_some()
    {
        let message = device().memory_report().unwrap_err().to_string();
        assert!(message.contains("ANABRANCH_TRACK_ARRAYS"), "{message}");
    }
}
