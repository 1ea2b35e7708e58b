//! The PTX machine beside PoCL, which compiles the same kernels and checks nothing.

use anabranch::{Config, CpuChecks};
use anabranch_bench::ptx_kernels::Work;
use anyhow::Result;
use serde_json::{Value, json};

use crate::{measure, opencl};

/// For each setting of the checks: its name, and the most that the geometric mean of our time over PoCL's and
/// the worst kernel's ratio are meant to be.
const TARGETS: [(&str, f64, Option<f64>); 2] = [("bounds", 4.0, Some(8.0)), ("all", 15.0, None)];

/// Adds a row for each kernel to `report`, and the ratios for each setting.
pub fn compare(config: &Config, report: &mut Value) -> Result<()> {
    let pocl = opencl::Pocl::open()?;
    report["ptx"] = json!({ "peer": pocl.version });
    let mut rows = Vec::new();
    for work in Work::ALL {
        let samplers = vec![
            ("bounds", work.ours(config, CpuChecks::BOUNDS)?),
            ("all", work.ours(config, CpuChecks::ALL)?),
            ("pocl", pocl.sampler(work)?),
        ];
        let name = format!("ptx_{}", work.name());
        let times = measure(&name, samplers, 3.0)?;
        rows.push(times.clone());
        report["rows"][name] = times;
    }
    for (checks, most, most_of_one) in TARGETS {
        let time = |row: &Value, side| row[side].as_f64().unwrap_or(f64::NAN);
        let ratios = Vec::from_iter(rows.iter().map(|row| time(row, checks) / time(row, "pocl")));
        let mean = ratios.iter().product::<f64>().powf(1.0 / ratios.len() as f64);
        let worst = ratios.iter().copied().fold(0.0, f64::max);
        let is_met = mean <= most && most_of_one.is_none_or(|most| worst <= most);
        let of_one = most_of_one.map(|most| format!(", and {most} for each")).unwrap_or_default();
        println!(
            "{:22}{mean:.2} times PoCL's time, from {ratios:.2?}; the target of {most}{of_one} is {}",
            format!("ptx, {checks}"),
            if is_met { "met" } else { "missed" },
        );
        report["ptx"][checks] =
            json!({ "geometric_mean": mean, "worst": worst, "target": most, "is_met": is_met });
    }
    Ok(())
}
