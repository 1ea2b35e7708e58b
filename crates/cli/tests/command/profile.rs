use serde_json::Value;

use crate::classify::Album;
use crate::train::Data;
use crate::{Run, assert_mentions};

#[test]
fn classify_prints_a_table_and_writes_a_trace_beside_its_json() {
    let album = Album::with_weights();
    let args = ["cat.png", "rocket.png", "--batch=1", "--json", "--profile", "--trace=run.json"];
    let (results, table) = album.untrained(&args).succeeds();
    assert_eq!(serde_json::from_str::<Vec<Value>>(&results).unwrap().len(), 2);
    let row = table.lines().find(|line| line.contains("replay")).unwrap();
    assert_mentions(row, &[" 2 ", "%"]);

    let trace = std::fs::read(album.path("run.json")).unwrap();
    let trace: Value = serde_json::from_slice(&trace).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    for stream in ["upload", "compute"] {
        assert!(events.iter().any(|event| event["args"]["name"] == stream));
    }
    assert_eq!(events.iter().filter(|event| event["name"] == "replay").count(), 2);
}

#[test]
fn a_trace_that_is_cut_or_cannot_be_written_is_reported() {
    let album = Album::with_weights();
    let mut command = album.untrained(&["--trace", "run.json"]);
    assert_mentions(&command.env("ANABRANCH_TRACE_LIMIT", "1").succeeds().1, &["was cut"]);
    let (results, error) = album.untrained(&["--trace", "absent/run.json"]).fails();
    assert_mentions(&error, &["absent/run.json"]);
    assert_eq!(results, "");
}

#[test]
fn eager_training_shows_the_auxiliary_stream() {
    let data = Data::new(40);
    let args = ["--eager", "--batch", "20", "--profile", "--trace", "run.json"];
    assert_mentions(&data.train(&args).succeeds().1, &["conv2d_backward_filter"]);
    let trace = std::fs::read_to_string(data.path("run.json")).unwrap();
    assert_mentions(&trace, &[r#""name":"auxiliary""#, r#""name":"upload""#, r#""ph":"s""#]);
}
