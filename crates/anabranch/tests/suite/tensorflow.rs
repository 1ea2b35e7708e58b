//! TensorFlow's messages, against files that TensorFlow wrote or judged, and against bad input.

use std::io;

use anabranch::formats::tensorflow::Encoding::{Binary, Json, Text};
use anabranch::formats::tensorflow::MessageType::{ConfigProto, GpuOptions};
use anabranch::formats::tensorflow::{self, Encoding, Error, MessageType, StreamMergeOptions};
use anabranch::{Config, MemoryLimit, StreamMerge};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::golden::{self, hex};

fn cases() -> Vec<(Value, Vec<u8>)> {
    golden::cases(include_str!("../data/tensorflow.json"))
}

/// Applies a message to the defaults, which an error must leave as they were.
fn load(
    bytes: impl AsRef<[u8]>,
    message: MessageType,
    encoding: Encoding,
) -> Result<(Config, Vec<String>), Error> {
    let mut config = Config::default();
    let result = tensorflow::apply(&mut config, bytes.as_ref(), message, encoding);
    assert!(result.is_ok() || config == Config::default());
    Ok((config, result?))
}

fn load_golden(name: &str) -> (Config, Vec<String>) {
    let (case, bytes) = cases().into_iter().find(|(case, _)| case["file"] == name).unwrap();
    let message = case["message"].as_str().unwrap().parse().unwrap();
    load(bytes, message, Encoding::from_path(name).unwrap()).unwrap()
}

fn flags(merge: StreamMerge) -> Value {
    json!([merge.host_to_device, merge.device_to_host, merge.device_to_device])
}

fn written(options: &StreamMergeOptions, encoding: Encoding) -> Vec<u8> {
    let mut bytes = Vec::new();
    options.write(&mut bytes, encoding).unwrap();
    bytes
}

#[test]
fn messages_get_tensorflows_verdicts() {
    let mut cases = cases();
    cases.retain(|(case, _)| case["encoding"] != "delimited");
    assert_eq!(cases.len(), 70);
    for (case, bytes) in &cases {
        let name = case["file"].as_str().unwrap();
        let message = case["message"].as_str().unwrap().parse().unwrap();
        let encoding = Encoding::from_path(name).unwrap();
        let loaded = load(bytes, message, encoding);
        if case["ok"] == false {
            assert!(matches!(loaded, Err(Error::Malformed { .. })), "{name}");
            continue;
        }
        let (config, mut unused) = loaded.unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_eq!(flags(config.merge), case["merge"], "{name}");
        let binary = case["binary_hex"].as_str().map_or(bytes.clone(), hex);
        assert_eq!(load(&binary, message, Binary).unwrap(), (config.clone(), unused.clone()));
        if message != MessageType::StreamMergeOptions {
            unused.retain(|path| !path.contains('#'));
            let recorded = load(case["value"].to_string(), message, Json).unwrap();
            assert_eq!(recorded, (config, unused), "{name}");
            continue;
        }
        let options = StreamMergeOptions::read(bytes.as_slice(), encoding).unwrap();
        assert_eq!(written(&options, Binary), binary, "{name}");
        let unknown = Value::from_iter(options.unknown_fields());
        assert_eq!(&unknown, case.get("unknown_fields").unwrap_or(&json!([])), "{name}");
        if case["origin"] == "tensorflow" {
            assert_eq!(&written(&options, encoding), bytes, "{name}");
        }
    }
}

#[test]
fn delimited_messages_get_tensorflows_verdicts() {
    let mut cases = cases();
    cases.retain(|(case, _)| case["encoding"] == "delimited");
    assert_eq!(cases.len(), 10);
    for (case, bytes) in &cases {
        let mut input = bytes.as_slice();
        let next = || StreamMergeOptions::read_delimited(&mut input).transpose();
        let messages: Result<Vec<_>, _> = std::iter::from_fn(next).collect();
        assert_eq!(messages.is_ok(), case["ok"], "{}", case["file"]);
        let Ok(messages) = messages else { continue };
        let merges = messages.iter().map(|options| json!({ "merge": flags(options.merge) }));
        assert_eq!(Value::from_iter(merges), case["messages"]);
        let mut again = Vec::new();
        messages.iter().for_each(|options| options.write_delimited(&mut again).unwrap());
        assert_eq!(&again, bytes);
    }
}

#[test]
fn unknown_fields_keep_their_order_and_stay_out_of_text() {
    // Field 9, a group 5, and a field 4 so long that the message's length takes two bytes.
    let unknown = [hex("4801 2b08012c 22c801"), vec![7; 200]].concat();
    let options = StreamMergeOptions::read(unknown.as_slice(), Binary).unwrap();
    assert_eq!(written(&options, Binary), unknown);
    assert_eq!((written(&options, Text), written(&options, Json)), ("".into(), "{}".into()));
    let mut delimited = Vec::new();
    options.write_delimited(&mut delimited).unwrap();
    for cut in 1..delimited.len() {
        assert!(StreamMergeOptions::read_delimited(&delimited[..cut]).is_err());
    }
    assert_eq!(StreamMergeOptions::read_delimited(delimited.as_slice()).unwrap(), Some(options));
    assert_eq!(StreamMerge::from(StreamMergeOptions::from(StreamMerge::ALL)), StreamMerge::ALL);
}

#[test]
fn a_full_message_sets_every_setting_and_reports_the_rest() {
    let mut expected = Config::default();
    expected.gpu_count = Some(2);
    expected.threads = 4;
    expected.visible_devices = Some(vec![1, 0]);
    expected.memory_limit = MemoryLimit::FreeLess(300 << 20);
    expected.copy_streams = 2;
    expected.pinned_limit = Some(1025 << 19);
    expected.pinned_growth = false;
    expected.merge = StreamMerge { device_to_host: false, ..StreamMerge::ALL };
    let unused = [
        "allow_soft_placement",
        "gpu_options.allocator_type",
        "gpu_options.experimental.use_cuda_malloc_async",
        "gpu_options.force_gpu_compatible",
        "gpu_options.per_process_gpu_memory_fraction",
        "gpu_options.polling_active_delay_usecs",
        "graph_options",
        "inter_op_parallelism_threads",
    ];
    for name in ["config_full.pb", "config_full.pbtxt", "config_full.json"] {
        assert_eq!(load_golden(name), (expected.clone(), unused.map(String::from).into()));
    }
}

#[test]
fn the_message_of_eager_mode_turns_gpus_off() {
    let (config, unused) = load_golden("config_eager.pb");
    assert_eq!((config.gpu_count, config.threads, config.memory_growth), (Some(0), 3, false));
    assert!(unused.contains(&r#"device_count["CPU"]"#.to_owned()), "{unused:?}");
}

#[test]
fn unknown_binary_fields_are_reported_at_every_level() {
    let (_, unused) = load_golden("config_unknown_every_level.pb");
    let mut levels: Vec<_> = unused.iter().map(|path| path.split_once('#').unwrap().0).collect();
    levels.dedup();
    let inner = "gpu_options.experimental.stream_merge_options.";
    assert_eq!(levels, ["", "gpu_options.", "gpu_options.experimental.", inner]);
}

#[test]
fn options_for_graphs_and_clusters_do_not_stop_the_load() {
    let text = r#"
        graph_options {
          optimizer_options { global_jit_level: ON_1 }
          rewrite_options {
            layout_optimizer: OFF  memory_optimization: NO_MEM_OPT  optimizers: ["pruning", "remap"]
            custom_optimizers { name: "Mine" parameter_map { key: "size" value { i: 8 } } }
          }
        }
        cluster_def { job { name: "worker" tasks { key: 0 value: "first" } } }
        experimental { mlir_bridge_rollout: MLIR_BRIDGE_ROLLOUT_ENABLED coordination_config {} }
        gpu_options { experimental { virtual_devices { memory_limit_mb: [512, 512] } } }
        intra_op_parallelism_threads: 2"#;
    let (config, unused) = load(text, ConfigProto, Text).unwrap();
    assert_eq!(config.threads, 2);
    let virtual_devices = "gpu_options.experimental.virtual_devices";
    assert_eq!(unused, ["cluster_def", "experimental", virtual_devices, "graph_options"]);
}

#[test]
fn a_message_changes_only_what_it_sets() {
    let (before, _) = load_golden("config_full.pb");
    let (mut config, mut expected) = (before.clone(), before);
    let mut apply = |text: &str| {
        tensorflow::apply(&mut config, text.as_bytes(), ConfigProto, Text).unwrap();
        config.clone()
    };
    assert_eq!(apply("intra_op_parallelism_threads: 0"), expected);
    let unset = "gpu_options { allow_growth: true experimental { gpu_host_mem_limit_in_mb: -1 } }";
    assert_eq!(apply(unset), expected);
    expected.memory_growth = false;
    expected.memory_limit = MemoryLimit::Fraction(0.25);
    assert_eq!(apply("gpu_options { per_process_gpu_memory_fraction: 0.25 }"), expected);
    expected.merge = StreamMerge::default();
    assert_eq!(apply("gpu_options { experimental { stream_merge_options {} } }"), expected);
}

#[test]
fn a_bad_value_is_named_with_what_is_accepted() {
    for (path, value, accepted) in [
        ("intra_op_parallelism_threads", "-1", "0 to 1024"),
        ("intra_op_parallelism_threads", "1025", "0 to 1024"),
        ("intra_op_parallelism_threads", "\"four\"", "integer"),
        ("gpu_options.allow_growth", "\"yes\"", "expected"),
        ("gpu_options.visible_device_list", "\"0,0\"", "different"),
        ("gpu_options.visible_device_list", "\"0;1\"", "commas"),
        ("gpu_options.per_process_gpu_memory_fraction", "1.5", "0 to 1"),
        ("gpu_options.per_process_gpu_memory_fraction", "nan", "0 to 1"),
        ("gpu_options.experimental.num_dev_to_dev_copy_streams", "5", "0 to 4"),
        ("gpu_options.experimental.gpu_host_mem_limit_in_mb", "inf", "finite"),
        ("gpu_options.experimental.gpu_system_memory_size_in_mb", "-3", "from 0"),
    ] {
        let (open, close) = (path.replace('.', " { "), "}".repeat(path.matches('.').count()));
        let text = format!("device_count {{ key: 'GPU' value: 1 }}\n{open}: {value} {close}");
        let message = load(text, ConfigProto, Text).unwrap_err().to_string().to_lowercase();
        let field = path.rsplit('.').next().unwrap();
        assert!([field, value, accepted].iter().all(|part| message.contains(part)), "{message}");
    }
    let error = load(r#"{"deviceCount": {"GPU": -1}}"#, ConfigProto, Json).unwrap_err();
    assert_eq!(error.to_string(), r#"device_count["GPU"] is "-1", but must be 0 or more"#);
    let message = load("{\n\"allowGrowth\":\n 1}", GpuOptions, Json).unwrap_err().to_string();
    assert!(["allowGrowth", "boolean", "line 3"].iter().all(|p| message.contains(p)), "{message}");
    let message = load("\n\nallow_grwth: true", GpuOptions, Text).unwrap_err().to_string();
    assert!(message.contains("allow_grwth") && message.contains("line 3"), "{message}");
}

#[test]
fn text_reads_the_same_however_it_was_saved() {
    for (text, encoding) in [
        ("\u{feff}# two\r\nvisible_device_list:\t\"2, 0\"\r\n", Text),
        ("\u{feff}{\r\n\t\"visibleDeviceList\": \"2, 0\"\r\n}\r\n", Json),
    ] {
        assert_eq!(load(text, GpuOptions, encoding).unwrap().0.visible_devices, Some(vec![2, 0]));
        let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert!(load(utf16, GpuOptions, encoding).unwrap_err().to_string().contains("UTF-8"));
    }
    assert!(load("{} {}", GpuOptions, Json).unwrap_err().to_string().contains("trailing"));
}

#[test]
fn names_and_extensions_take_any_letter_case() {
    assert_eq!("gpuoptions".parse::<MessageType>().unwrap().to_string(), "GPUOptions");
    assert!("GPU".parse::<MessageType>().unwrap_err().to_string().contains("ConfigProto, GPU"));
    let encodings = ["a.PB", "a.json/b.PbTxt", "c.JSON"].map(|p| Encoding::from_path(p).unwrap());
    assert_eq!(encodings, [Binary, Text, Json]);
    assert!(Encoding::from_path("config").unwrap_err().to_string().contains(".pbtxt"));
}

#[test]
fn endless_input_is_refused() {
    for encoding in [Binary, Text, Json] {
        let result =
            tensorflow::apply(&mut Config::default(), io::repeat(32), GpuOptions, encoding);
        assert!(matches!(result, Err(Error::TooLarge { limit: 1_048_576, .. })));
    }
    let huge = StreamMergeOptions::read_delimited(hex("ffffffff07").as_slice());
    assert!(matches!(huge, Err(Error::TooLarge { .. })));
    let endless_length = StreamMergeOptions::read_delimited(io::repeat(0x80));
    assert!(matches!(endless_length, Err(Error::Malformed { .. })));
}

#[test]
fn deep_nesting_is_refused_without_overflowing_the_stack() {
    for (level, encoding) in [
        (&hex("a306")[..], Binary),
        (b"gpu_options {", Text),
        (b"[a/ConfigProto] {", Text),
        (b"[a/tensorflow.ConfigProto] {", Text),
        (b"[a/tensorflow-config.ConfigProto] {", Text),
        (b"[a/google.protobuf.Any] {", Text),
        (b"{\"gpuOptions\":", Json),
        (b"{\"other\":", Json),
        (b"[", Json),
    ] {
        let bytes = level.repeat(1_000_000 / level.len());
        for message in [ConfigProto, MessageType::StreamMergeOptions] {
            assert!(matches!(load(&bytes, message, encoding), Err(Error::Malformed { .. })));
        }
    }
}

#[test]
fn long_comments_and_tokens_do_not_overflow_the_stack() {
    for piece in ["#\n", " ", "#"] {
        let text = piece.repeat(500_000) + "\nvisible_device_list: '3'";
        assert_eq!(load(text, GpuOptions, Text).unwrap().0.visible_devices, Some(vec![3]));
    }
    let string = format!("allocator_type: '{}'", "é".repeat(500_000));
    assert_eq!(load(string, GpuOptions, Text).unwrap().1, ["allocator_type"]);
    for piece in ["a", "1"] {
        assert!(load(piece.repeat(500_000), GpuOptions, Text).is_err());
    }
}

proptest! {
    #[test]
    fn a_damaged_file_loads_or_changes_nothing(
        edits in proptest::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        for (case, mut bytes) in cases() {
            let name = case["file"].as_str().unwrap();
            if name.starts_with("config_full") {
                edits.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
                let result = load(bytes, ConfigProto, Encoding::from_path(name).unwrap());
                let judged =
                    matches!(result, Ok(_) | Err(Error::Malformed { .. } | Error::Setting { .. }));
                prop_assert!(judged, "{result:?}");
            }
        }
    }
}
