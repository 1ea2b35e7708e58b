//! `peers OUT.json [ROW…]` times Anabranch beside its peers, taking turns on the same work.
//!
//! `ANABRANCH_DEVICE` chooses the device. The rows `scaling`, `memory`, `new_shapes` and `serve` are reported apart.
//! On the CPU, `scaling` runs only if it is named. So do a server's rows on either device, and `server`
//! names them all for a GPU. `awkward` names the loops that are compared with automatic graphs off. Python starts when a row first needs it.
//! `ptx` times the PTX machine beside PoCL, on the CPU whichever device is chosen, and also runs only if it is named.

mod driver;
mod opencl;
mod ptx;
mod python;
mod safe;
mod scaling;

use std::time::Duration;

use anabranch::{Config, Device, DeviceSelector, Tuning};
use anabranch_bench::eager::Passes;
use anabranch_bench::{self as bench, AWKWARD_ROWS, ROWS, SERVER_ROWS, Sampler, medians};
use anyhow::{Context, Result, ensure};
use python::Python;
use serde_json::{Map, Value, json};

const CPU_ROWS: [&str; 3] = ["resnet50_b1", "train_step", "decode_135m"];
/// The weights that `decode_1b` reads for each token.
const LLAMA_1B_GIB: f64 = 2.302;

fn main() -> Result<()> {
    env_logger::init();
    let mut arguments = std::env::args().skip(1);
    let path = arguments.next().context("usage: peers OUT.json [ROW…]")?;
    let mut chosen: Vec<String> = arguments.collect();
    if chosen.iter().any(|name| name == "server") {
        chosen.push("serve".into());
    }
    for (group, rows) in [("server", SERVER_ROWS), ("awkward", AWKWARD_ROWS)] {
        if let Some(place) = chosen.iter().position(|name| name == group) {
            chosen.splice(place..=place, rows.iter().map(|row| row.name.into()));
        }
    }
    let names: Vec<_> = ROWS
        .iter()
        .chain(SERVER_ROWS)
        .chain(AWKWARD_ROWS)
        .map(|row| row.name)
        .chain(["scaling", "memory", "new_shapes", "serve", "ptx"])
        .collect();
    ensure!(chosen.iter().all(|name| names.contains(&name.as_str())), "the rows are {names:?}");
    let config = bench::with_tuning(Config::from_env()?, Tuning::Quick);
    let device = Device::open(config.clone())?;
    let gpu = device.is_gpu();
    ensure!(
        !gpu || device.info().id == DeviceSelector::Cuda(0),
        "the peers use cuda:0; set CUDA_VISIBLE_DEVICES"
    );
    let runs = |name: &str| gpu || CPU_ROWS.contains(&name);
    ensure!(
        chosen.iter().all(|name| runs(name) || name == "scaling" || name == "ptx"),
        "on the CPU the rows are {CPU_ROWS:?}, scaling and ptx; `anabranch bench` times others alone"
    );
    let wanted = |name: &str| {
        if chosen.is_empty() { runs(name) } else { chosen.iter().any(|one| one == name) }
    };

    let python = Python::new(if gpu { "cuda" } else { "cpu" });
    let mut report = json!({ if gpu { "gpu" } else { "cpu" }: device.info().name, "rows": {} });
    let save = |report: &Value| {
        std::fs::write(&path, format!("{report:#}\n"))
            .with_context(|| format!("cannot write {path}"))
    };
    save(&report)?;
    let mut failed = Vec::new();
    // This comes first, since other rows would load the libraries' kernels for it.
    if chosen.iter().any(|name| name == "serve") {
        match serve(&config) {
            Ok(served) => {
                let [ours, warm] = ["ours", "warm"].map(|pass| &served[pass]["total"]);
                report["rows"]["serve"] = json!({ "ours": ours, "warm": warm });
                report["serve"] = served;
            }
            Err(error) => {
                eprintln!("{:22}failed: {error:#}", "serve");
                failed.push("serve");
            }
        }
        save(&report)?;
    }
    let named = SERVER_ROWS.iter().chain(AWKWARD_ROWS).filter(|_| !chosen.is_empty());
    for row in ROWS.iter().chain(named).filter(|row| wanted(row.name)) {
        let measured = (row.prepare)(&config).and_then(|ours| {
            let peers = if gpu {
                gpu_peers(row.name, &config, &python)?
            } else {
                cpu_peers(row.name, &python)?
            };
            measure(
                row.name,
                [("ours", ours)].into_iter().chain(peers).collect(),
                if gpu { 2.0 } else { 10.0 },
            )
        });
        match measured {
            Ok(times) => report["rows"][row.name] = times,
            Err(error) => {
                eprintln!("{:22}failed: {error:#}", row.name);
                failed.push(row.name);
            }
        }
        save(&report)?;
    }
    if chosen.iter().any(|name| name == "ptx") {
        if let Err(error) = ptx::compare(&config, &mut report) {
            eprintln!("{:22}failed: {error:#}", "ptx");
            failed.push("ptx");
        }
        save(&report)?;
    }
    if let Some(time) = report["rows"]["decode_1b"]["ours"].as_f64() {
        let per_gib = time_per_gib(&config)?;
        report["decode_1b_share_of_bandwidth"] = json!(LLAMA_1B_GIB * per_gib / time);
        println!("{:22}{:.2}", "its bandwidth", LLAMA_1B_GIB * per_gib / time);
    }
    if wanted("new_shapes") {
        let mut times = bench::new_shapes(&Config::from_env()?)?;
        let first = times.remove(0);
        let [median, ninety_ninth, slowest] = median_p99_and_slowest(times);
        report["new_shapes"] =
            json!({ "first": first, "median": median, "p99": ninety_ninth, "slowest": slowest });
        println!("{:22}{}", "new_shapes", report["new_shapes"]);
    }
    if wanted("scaling") {
        for series in scaling::SERIES.iter().filter(|series| gpu || !series.needs_gpu) {
            match series.measure(&config) {
                Ok(times) => report["scaling"][series.name] = times,
                Err(error) => {
                    eprintln!("{:22}failed: {error:#}", series.name);
                    failed.push(series.name);
                }
            }
            save(&report)?;
        }
    }
    if wanted("memory") {
        let ours = bench::resnet50_memory(&config)?;
        let ours = json!({ "live": ours.peak_live, "reserved": ours.peak_reserved });
        report["resnet50_peak_bytes"] = json!({ "ours": ours, "pytorch": python.ask("memory")? });
        println!("{:22}{}", "memory", report["resnet50_peak_bytes"]);
    }
    save(&report)?;
    ensure!(failed.is_empty(), "these rows failed: {failed:?}");
    Ok(())
}

/// The row `min` reads 1 GiB once, which is as fast as the memory goes.
fn time_per_gib(config: &Config) -> Result<f64> {
    let reading = ROWS.iter().filter(|row| row.name == "min").map(|row| (row.prepare)(config));
    Ok(medians(&mut reading.collect::<Result<Vec<_>>>()?, Duration::from_secs(1))?[0])
}

fn median_p99_and_slowest(mut times: Vec<f64>) -> [f64; 3] {
    times.sort_by(f64::total_cmp);
    [50, 99, 100].map(|share| times[(times.len() - 1) * share / 100])
}

/// A cold pass and a warm one, with the default settings. `tuned` is only for the memory's bandwidth.
fn serve(tuned: &Config) -> Result<Value> {
    let bench::Served { setup, cold, warm } = bench::serve(&Config::from_env()?)?;
    let per_gib = time_per_gib(tuned)?;
    let [cold_total, warm_total] = [&cold, &warm].map(|pass| pass.steps.iter().sum::<f64>());
    let changed = cold.replies.iter().zip(&warm.replies).filter(|(a, b)| a != b).count();
    println!(
        "{:22}ours {cold_total:.0} µs, warm {warm_total:.0} µs ({:.4}); setup {setup:.0} µs, {changed} replies differ",
        "serve",
        cold_total / warm_total
    );
    let mut report = json!({ "setup": setup, "replies_that_differ": changed });
    for (name, pass, total) in [("ours", cold, cold_total), ("warm", warm, warm_total)] {
        let tokens: usize = pass.replies.iter().map(Vec::len).sum();
        let [median, ninety_ninth, slowest] = median_p99_and_slowest(pass.steps[1..].to_vec());
        report[name] = json!({
            "total": total,
            "tokens_a_second": tokens as f64 * 1e6 / total,
            "steps": pass.steps.len(),
            "first": pass.steps[0],
            "median": median,
            "p99": ninety_ninth,
            "slowest": slowest,
            "slowest_step": pass.steps.iter().position(|&time| time == slowest),
            "share_of_bandwidth": pass.bytes as f64 / f64::from(1 << 30) * per_gib / total,
        });
        println!("  {name:20}{}", report[name]);
    }
    Ok(report)
}

type Named = Vec<(&'static str, Sampler)>;

fn gpu_peers(row: &str, config: &Config, python: &Python) -> Result<Named> {
    let our = |name: &str| {
        (ROWS
            .iter()
            .chain(SERVER_ROWS)
            .find(|row| row.name == name)
            .context("no such row")?
            .prepare)(config)
    };
    if let Some(awkward) = AWKWARD_ROWS.iter().find(|one| one.name == row) {
        let mut off = config.clone();
        off.auto_graphs = false;
        return Ok(vec![("off", (awkward.prepare)(&off)?)]);
    }
    Ok(match row {
        "launch" => vec![
            ("driver", driver::launch(false)?),
            ("cudarc", safe::launch(true)?),
            ("cudarc_untracked", safe::launch(false)?),
        ],
        "launch_busy" => vec![("driver", driver::launch(true)?)],
        "ping_pong" => vec![("driver", driver::ping_pong()?)],
        "alloc" => vec![("cudarc_untracked", safe::alloc()?)],
        "pinned_alloc" => vec![("cudarc", safe::pinned_alloc()?)],
        "upload_vec" => vec![("cudarc", safe::large_copy(true)?)],
        "download_vec" => vec![("cudarc", safe::large_copy(false)?)],
        "upload_pinned" => vec![("driver", driver::upload_pinned()?)],
        "round_trip" => vec![("cudarc", safe::round_trip()?)],
        "graph_chains" => vec![
            ("driver", driver::graph_chains(false)?),
            ("driver_forked", driver::graph_chains(true)?),
        ],
        "resnet50_serve" => vec![("resident", our("resnet50_b64")?)],
        "eager_loop" => vec![("driver", driver::passes(Passes::Equal)?)],
        "eager_changing" => vec![("driver", driver::passes(Passes::Changing)?)],
        "eager_random" => vec![("driver", driver::passes(Passes::Random)?)],
        "launch_wait" => vec![("driver", driver::launch_wait()?)],
        "resnet50_b1_eager" => vec![("graph", our("resnet50_b1")?)],
        "train_step_eager" => vec![("graph", our("train_step")?)],
        "decode_135m" | "alloc_60gib" | "held_start" => vec![],
        "decode_135m_eager" => vec![("graph", our("decode_135m")?)],
        "decode_await" => vec![("wait", our("decode_135m")?)],
        "decode_swap" => vec![("alone", bench::swapping(config, false)?)],
        _ => vec![("pytorch", python.sampler(row)?)],
    })
}

fn cpu_peers(row: &str, python: &Python) -> Result<Named> {
    let mut peers = vec![("pytorch", python.sampler(row)?)];
    if row == "resnet50_b1" {
        peers.push(("onnxruntime", python.sampler("resnet50_onnx")?));
    }
    Ok(peers)
}

fn measure(row: &str, named: Vec<(impl ToString, Sampler)>, seconds: f64) -> Result<Value> {
    let (names, mut samplers): (Vec<_>, Vec<_>) =
        named.into_iter().map(|(name, sampler)| (name.to_string(), sampler)).unzip();
    let times = medians(&mut samplers, Duration::from_secs_f64(seconds))?;
    let cells = names
        .iter()
        .zip(&times)
        .map(|(name, time)| format!("{name} {time:.3} µs ({:.4})", times[0] / time));
    println!("{row:22}{}", cells.collect::<Vec<_>>().join(", "));
    Ok(names.into_iter().zip(times.into_iter().map(Value::from)).collect::<Map<_, _>>().into())
}
