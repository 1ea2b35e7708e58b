use crate::{Run, anabranch, assert_mentions};

#[test]
fn reports_the_chosen_rows_and_the_faster_merge_setting() {
    let report = anabranch(["bench", "alloc", "round_trip", "--json"]).json();
    let rows = report["rows"].as_object().unwrap();
    assert_eq!(rows.keys().collect::<Vec<_>>(), ["alloc", "round_trip"]);
    assert!(rows.values().all(|row| row["ours"].as_f64().unwrap() > 0.0));
    let time = |setting: &str| report["merge"][setting].as_f64().unwrap();
    assert_eq!(time(report["merge"]["faster"].as_str().unwrap()), time("all").min(time("none")));
}

#[test]
fn an_unknown_row_is_refused_with_the_known_ones() {
    assert_mentions(&anabranch(["bench", "lunch"]).fails().1, &["lunch", "resnet50_b1"]);
}
