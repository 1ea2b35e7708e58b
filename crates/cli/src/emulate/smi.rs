//! Stands in for `nvidia-smi`, as far as build scripts use it: to list the GPUs, and to ask for their properties.

use std::ffi::OsString;

use anabranch_emulator_settings::Settings;
use anyhow::{Context, Result, bail, ensure};

use super::tools::ARCHITECTURE;

const NAME: &str = "Anabranch emulated GPU";

/// The first release of NVIDIA's driver for each version of CUDA.
fn driver_version(settings: &Settings) -> String {
    const FOR_12: [u32; 10] = [525, 530, 535, 545, 550, 555, 560, 565, 570, 575];
    let minor = settings.cuda.0 % 1000 / 10;
    format!(
        "{}.00",
        if settings.cuda.0 < 13_000 { FOR_12[minor as usize] } else { 580 + 10 * minor }
    )
}

/// The same as the device gives to programs.
fn uuid(gpu: usize) -> String {
    format!("GPU-616e6162-7261-6e63-682d-6770752d00{gpu:02x}")
}

/// The value of a field for one GPU, and its unit. No memory is in use, since each process has GPUs of its own.
fn field(name: &str, gpu: usize, settings: &Settings) -> Result<(String, &'static str)> {
    let value = match name {
        "memory.total" | "memory.free" => return Ok(((settings.memory >> 20).to_string(), "MiB")),
        "memory.used" => return Ok(("0".into(), "MiB")),
        "compute_cap" => format!("{}.{}", ARCHITECTURE / 10, ARCHITECTURE % 10),
        "name" | "gpu_name" => NAME.into(),
        "index" => gpu.to_string(),
        "count" => settings.gpus.to_string(),
        "uuid" | "gpu_uuid" => uuid(gpu),
        "pci.bus_id" | "gpu_bus_id" => format!("00000000:{:02X}:00.0", gpu + 1),
        "driver_version" => driver_version(settings),
        _ => bail!("the emulator's nvidia-smi has no field `{name}`"),
    };
    Ok((value, ""))
}

/// What `nvidia-smi` prints.
pub fn answer(arguments: &[OsString], settings: &Settings) -> Result<String> {
    ensure!(settings.gpus > 0, "No devices were found");
    let (mut gpus, mut query, mut format) = (Vec::from_iter(0..settings.gpus), None, String::new());
    let mut is_list = false;
    let mut arguments = arguments.iter().map(|argument| argument.to_string_lossy().into_owned());
    while let Some(argument) = arguments.next() {
        let (option, value) =
            argument.split_once('=').map_or((&*argument, None), |(a, b)| (a, Some(b.into())));
        let value = || {
            value.or_else(|| arguments.next()).with_context(|| format!("{option} needs a value"))
        };
        match option {
            "-L" | "--list-gpus" => is_list = true,
            "--version" => {}
            "--query-gpu" => query = Some(value()?),
            "--format" => format = value()?,
            "-i" | "--id" => {
                let find = |id: &str| {
                    (0..settings.gpus).find(|&gpu| id == gpu.to_string() || id == uuid(gpu))
                };
                gpus = value()?
                    .split(',')
                    .map(find)
                    .collect::<Option<_>>()
                    .context("No devices were found")?;
            }
            _ => bail!("the emulator's nvidia-smi has no option {option}"),
        }
    }
    let Some(query) = query else {
        let heading = format!(
            "Driver Version: {}    CUDA Version: {}\n",
            driver_version(settings),
            settings.cuda
        );
        let list = gpus.iter().map(|&gpu| format!("GPU {gpu}: {NAME} (UUID: {})\n", uuid(gpu)));
        return Ok((!is_list).then_some(heading).into_iter().chain(list).collect());
    };
    let has = |word| format.split(',').any(|one| one.trim() == word);
    ensure!(has("csv"), "--query-gpu needs --format=csv");
    let line = |gpu: Option<usize>| {
        let cells = query.split(',').map(str::trim).map(|name| {
            Ok(match (gpu, field(name, gpu.unwrap_or(0), settings)?) {
                (None, (_, "")) => name.into(),
                (None, (_, unit)) => format!("{name} [{unit}]"),
                (_, (value, unit)) if unit.is_empty() || has("nounits") => value,
                (_, (value, unit)) => format!("{value} {unit}"),
            })
        });
        Ok(cells.collect::<Result<Vec<_>>>()?.join(", ") + "\n")
    };
    (!has("noheader"))
        .then_some(None)
        .into_iter()
        .chain(gpus.into_iter().map(Some))
        .map(line)
        .collect()
}

#[test]
fn queries_are_answered_or_refused() {
    let settings = Settings { gpus: 2, ..Settings::default() };
    let ask =
        |line: &str| answer(&line.split(' ').map(OsString::from).collect::<Vec<_>>(), &settings);
    assert_eq!(ask("--query-gpu=compute_cap --format=csv").unwrap(), "compute_cap\n8.0\n8.0\n");
    let line = "-i 1 --query-gpu index,memory.total --format=csv";
    assert_eq!(ask(line).unwrap(), "index, memory.total [MiB]\n1, 8192 MiB\n");
    assert_eq!(ask(&format!("{line},noheader,nounits")).unwrap(), "1, 8192\n");
    assert_eq!(ask("-L").unwrap().lines().count(), 2);
    for line in
        ["-i 2", "--query-gpu=fan.speed --format=csv", "--query-gpu=name", "--format", "-pm 1"]
    {
        assert!(ask(line).is_err(), "{line}");
    }
}
