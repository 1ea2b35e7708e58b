//! `anabranch bench`.

use std::time::Duration;

use anabranch::{StreamMerge, Tuning};
use anabranch_bench::{PTX_ROWS, ROWS, SERVER_ROWS, medians, round_trip};
use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use serde_json::json;

use crate::options::{self, DeviceOptions};

const BUDGET: Duration = Duration::from_millis(700);

/// Time Anabranch on this machine
#[derive(clap::Args)]
pub struct Args {
    /// The rows to measure [default: all but those of the PTX machine and of a language-model server]
    #[arg(value_name = "ROW", value_parser = PossibleValuesParser::new(ROWS.iter().chain(SERVER_ROWS).chain(PTX_ROWS).map(|row| row.name)))]
    rows: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceOptions,
}

pub fn run(args: Args) -> Result<()> {
    let device = options::open_for_networks(args.device.config_with(Tuning::Quick)?)?;
    let (mut config, name) = (device.config().clone(), device.info().name.clone());
    config.device = device.info().id;
    drop(device);
    let wanted = |name: &str| args.rows.is_empty() || args.rows.iter().any(|row| row == name);
    let mut report = json!({ "device": config.device.to_string(), "name": name, "rows": {} });
    if !args.json {
        out!("{} ({name}), medians", config.device)?;
    }
    let mut failures = 0;
    let named = SERVER_ROWS.iter().chain(PTX_ROWS).filter(|_| !args.rows.is_empty());
    for row in ROWS.iter().chain(named).filter(|row| wanted(row.name)) {
        // A row that needs more memory than there is should not cost the others.
        match (row.prepare)(&config).and_then(|sampler| medians(&mut [sampler], BUDGET)) {
            Ok(times) if args.json => report["rows"][row.name] = json!({ "ours": times[0] }),
            Ok(times) => out!("{:18}{:14.2} µs", row.name, times[0])?,
            Err(error) => {
                note!("error: {}: {error:#}", row.name);
                failures += 1;
            }
        }
    }
    if wanted("round_trip") {
        let with = |merge| {
            let mut config = config.clone();
            config.merge = merge;
            round_trip(&config)
        };
        let mut samplers = [with(StreamMerge::default())?, with(StreamMerge::ALL)?];
        let times = medians(&mut samplers, BUDGET).context("comparing merge settings")?;
        let (none, all) = (times[0], times[1]);
        let faster = if all < none { "all" } else { "none" };
        report["merge"] = json!({ "none": none, "all": all, "faster": faster });
        if !args.json {
            out!(
                "A round trip takes {none:.2} µs on separate streams and {all:.2} µs on merged ones,"
            )?;
            out!("so ANABRANCH_MERGE={faster} is faster here for small copies.")?;
        }
    }
    if args.json {
        out!("{report:#}")?;
    }
    ensure!(failures == 0, "{failures} of the rows failed");
    Ok(())
}
