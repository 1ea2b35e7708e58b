//! Settings from environment variables.

use std::ffi::OsString;

use super::{
    Config, CpuChecks, CpuKernels, DeviceSelector, MAX_THREADS, MemoryLimit, StreamMerge, Tuning,
    Without, setting,
};
use crate::base::error::{Call, Outcome, Result};

impl Config {
    /// The defaults, changed by the `ANABRANCH_*` variables that are set and not blank.
    ///
    /// | Variable | Values |
    /// |---|---|
    /// | `ANABRANCH_DEVICE` | `auto`, `cpu`, `cuda`, `cuda:N` |
    /// | `ANABRANCH_LIBRARY_PATH` | folders, separated as in `PATH` |
    /// | `ANABRANCH_CACHE_DIR` | a folder |
    /// | `ANABRANCH_THREADS` | 0 to 1024 |
    /// | `ANABRANCH_MERGE` | `all`, `none`, or some of `h2d,d2h,d2d` |
    /// | `ANABRANCH_COPY_STREAMS` | 1 to 4 |
    /// | `ANABRANCH_WORKER_STREAMS` | 1 or 2; if unset, `MXNET_GPU_WORKER_NSTREAMS` counts |
    /// | `ANABRANCH_MEMORY_LIMIT` | a size such as `512MiB`, or a share such as `80%` |
    /// | `ANABRANCH_PINNED_LIMIT` | a size |
    /// | `ANABRANCH_TUNING` | `stored`, `off`, `deterministic`, `adaptive`, `quick`, `thorough` |
    /// | `ANABRANCH_AUTO_GRAPHS`, `ANABRANCH_DEBUG_SYNC`, `ANABRANCH_CHECK_KERNELS` | `1`, `true`, `on`, `yes` or their opposites |
    /// | `ANABRANCH_HOSTILE_SCHEDULE` | a seed from 0 to 2⁶⁴ − 1, or `off` |
    /// | `ANABRANCH_CPU_KERNELS` | `rust`, `ptx` |
    /// | `ANABRANCH_CPU_CHECKS` | `all`, or some of `bounds,races,unset` |
    /// | `ANABRANCH_WITHOUT` | `none`, or some of `virtual-memory,stream-memory-ops,bf16,peer-access` |
    #[track_caller]
    pub fn from_env() -> Result<Self> {
        Call::run("Config::from_env", |_| Self::from_variables(&|name| std::env::var_os(name)))
    }

    fn from_variables(lookup: &dyn Fn(&str) -> Option<OsString>) -> Outcome<Self> {
        let env = Variables(lookup);
        let mut config = Self::default();
        if let Some(path) = env.raw("ANABRANCH_LIBRARY_PATH") {
            config.library_path = std::env::split_paths(&path).collect();
        }
        if let Some(dir) = env.raw("ANABRANCH_CACHE_DIR") {
            config.cache_dir = Some(dir.into());
        }
        let devices = DeviceSelector::ACCEPTED;
        env.set(&mut config.device, "ANABRANCH_DEVICE", devices, DeviceSelector::parse)?;
        env.count(&mut config.threads, "ANABRANCH_THREADS", 0, MAX_THREADS)?;
        env.count(&mut config.copy_streams, "ANABRANCH_COPY_STREAMS", 1, 4)?;
        if env.raw("ANABRANCH_WORKER_STREAMS").is_some() {
            env.count(&mut config.worker_streams, "ANABRANCH_WORKER_STREAMS", 1, 2)?;
        } else {
            let clamp = |text: &str| text.parse().ok().map(|n: i64| n.clamp(1, 2) as usize);
            env.set(&mut config.worker_streams, "MXNET_GPU_WORKER_NSTREAMS", "an integer", clamp)?;
        }
        let merges = "all, none, or some of h2d, d2h and d2d, separated by commas";
        env.set(&mut config.merge, "ANABRANCH_MERGE", merges, merge)?;
        let sizes = "a size in B, KiB, MiB, GiB, TiB, kB, MB, GB or TB";
        let limits = format!("{sizes}, or a share above 0% and up to 100%");
        env.set(&mut config.memory_limit, "ANABRANCH_MEMORY_LIMIT", &limits, limit)?;
        let pinned = |text: &str| size(text).map(Some);
        env.set(&mut config.pinned_limit, "ANABRANCH_PINNED_LIMIT", sizes, pinned)?;
        let tunings = "stored, off, deterministic, adaptive, quick or thorough";
        env.set(&mut config.tuning, "ANABRANCH_TUNING", tunings, tuning)?;
        env.set(&mut config.auto_graphs, "ANABRANCH_AUTO_GRAPHS", SWITCHES, switch)?;
        env.set(&mut config.debug_sync, "ANABRANCH_DEBUG_SYNC", SWITCHES, switch)?;
        env.set(&mut config.check_kernels, "ANABRANCH_CHECK_KERNELS", SWITCHES, switch)?;
        let seed =
            |text: &str| if text == "off" { Some(None) } else { text.parse().ok().map(Some) };
        let seeds = "a seed from 0 to 18446744073709551615, or off";
        env.set(&mut config.hostile_schedule, "ANABRANCH_HOSTILE_SCHEDULE", seeds, seed)?;
        env.set(
            &mut config.cpu_kernels,
            "ANABRANCH_CPU_KERNELS",
            "rust or ptx",
            |text| match text {
                "rust" => Some(CpuKernels::Rust),
                "ptx" => Some(CpuKernels::Ptx),
                _ => None,
            },
        )?;
        let checks = "all, or some of bounds, races and unset, separated by commas";
        env.set(&mut config.cpu_checks, "ANABRANCH_CPU_CHECKS", checks, cpu_checks)?;
        let features = "none, or some of virtual-memory, stream-memory-ops, bf16 and peer-access, \
            separated by commas";
        env.set(&mut config.without, "ANABRANCH_WITHOUT", features, without)?;
        Ok(config)
    }
}

pub(super) struct Variables<'a>(pub &'a dyn Fn(&str) -> Option<OsString>);

impl Variables<'_> {
    pub fn raw(&self, name: &str) -> Option<OsString> {
        self.0(name).filter(|value| !value.to_string_lossy().trim().is_empty())
    }

    /// Sets `field` from the variable, if that is set. `parse` sees trimmed lower-case text.
    pub fn set<T>(
        &self,
        field: &mut T,
        name: &str,
        accepted: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Outcome {
        if let Some(value) = self.raw(name) {
            let value = value.to_string_lossy();
            *field = parse(&value.trim().to_ascii_lowercase())
                .ok_or_else(|| setting(name, value, accepted))?;
        }
        Ok(())
    }

    fn count(&self, field: &mut usize, name: &str, low: usize, high: usize) -> Outcome {
        self.set(field, name, &format!("from {low} to {high}"), |text| {
            text.parse().ok().filter(|count| (low..=high).contains(count))
        })
    }
}

pub(super) const SWITCHES: &str = "1, true, on, yes, 0, false, off or no";

pub(super) fn switch(text: &str) -> Option<bool> {
    match text {
        "1" | "true" | "on" | "yes" => Some(true),
        "0" | "false" | "off" | "no" => Some(false),
        _ => None,
    }
}

fn tuning(text: &str) -> Option<Tuning> {
    match text {
        "stored" => Some(Tuning::Stored),
        "off" => Some(Tuning::Off),
        "deterministic" => Some(Tuning::Deterministic),
        "adaptive" => Some(Tuning::Adaptive),
        "quick" => Some(Tuning::Quick),
        "thorough" => Some(Tuning::Thorough),
        _ => None,
    }
}

fn merge(text: &str) -> Option<StreamMerge> {
    let mut merge = StreamMerge::default();
    for word in text.split(',').map(str::trim) {
        match word {
            "all" => merge = StreamMerge::ALL,
            "none" if text == "none" => {}
            "h2d" | "host_to_device" => merge.host_to_device = true,
            "d2h" | "device_to_host" => merge.device_to_host = true,
            "d2d" | "device_to_device" => merge.device_to_device = true,
            _ => return None,
        }
    }
    Some(merge)
}

fn cpu_checks(text: &str) -> Option<CpuChecks> {
    let mut checks = CpuChecks::BOUNDS;
    for word in text.split(',').map(str::trim) {
        match word {
            "all" => checks = CpuChecks::ALL,
            "bounds" => {}
            "races" => checks.races = true,
            "unset" => checks.unset = true,
            _ => return None,
        }
    }
    Some(checks)
}

fn without(text: &str) -> Option<Without> {
    let mut without = Without::default();
    for word in text.replace('_', "-").split(',').map(str::trim) {
        match word {
            "none" if text == "none" => {}
            "virtual-memory" => without.virtual_memory = true,
            "stream-memory-ops" => without.stream_memory_ops = true,
            "bf16" => without.bf16 = true,
            "green-contexts" => without.green_contexts = true,
            "peer-access" => without.peer_access = true,
            _ => return None,
        }
    }
    Some(without)
}

fn size(text: &str) -> Option<usize> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit: u64 = match &text[number.len()..] {
        "" | "b" => 1,
        "k" | "kib" => 1 << 10,
        "m" | "mib" => 1 << 20,
        "g" | "gib" => 1 << 30,
        "t" | "tib" => 1 << 40,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        "tb" => 1_000_000_000_000,
        _ => return None,
    };
    let bytes = number.trim().parse::<f64>().ok()? * unit as f64;
    // A bare "0.5" is more likely meant as a share than as half a byte.
    let whole = unit > 1 || bytes.fract() == 0.0;
    (whole && (0.0..isize::MAX as f64).contains(&bytes)).then_some(bytes as usize)
}

fn limit(text: &str) -> Option<MemoryLimit> {
    let Some(percent) = text.strip_suffix('%') else {
        return size(text).map(MemoryLimit::Bytes);
    };
    let share = percent.trim().parse::<f64>().ok()? / 100.0;
    (share > 0.0 && share <= 1.0).then_some(MemoryLimit::Fraction(share))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> Outcome<Config> {
        Config::from_variables(&|name| {
            variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into())
        })
    }

    #[test]
    fn spacing_and_letter_case_do_not_matter() {
        let config = read(&[
            ("ANABRANCH_DEVICE", " CUDA:1\r"),
            ("ANABRANCH_MERGE", "H2D, d2d"),
            ("ANABRANCH_MEMORY_LIMIT", "1.5 GiB"),
            ("ANABRANCH_PINNED_LIMIT", "2mb"),
            ("ANABRANCH_DEBUG_SYNC", "On"),
            ("ANABRANCH_AUTO_GRAPHS", " Off\r"),
            ("ANABRANCH_THREADS", " "),
            ("ANABRANCH_WITHOUT", "Virtual_Memory, BF16"),
            ("ANABRANCH_HOSTILE_SCHEDULE", " 7\r"),
        ])
        .unwrap();
        assert_eq!(config.device, DeviceSelector::Cuda(1));
        assert_eq!(config.merge, StreamMerge { device_to_host: false, ..StreamMerge::ALL });
        assert_eq!(config.memory_limit, MemoryLimit::Bytes(3 << 29));
        assert_eq!(config.pinned_limit, Some(2_000_000));
        assert!(config.debug_sync && !config.auto_graphs);
        assert_eq!(config.hostile_schedule, Some(7));
        assert_eq!(config.threads, 0);
        assert_eq!(
            config.without,
            Without { virtual_memory: true, bf16: true, ..Without::default() }
        );
    }

    #[test]
    fn a_malformed_variable_is_named_with_its_accepted_values() {
        for (name, value, accepted) in [
            ("ANABRANCH_DEVICE", "gpu0", "cuda:N"),
            ("ANABRANCH_THREADS", "-1", "0 to 1024"),
            ("ANABRANCH_COPY_STREAMS", "5", "1 to 4"),
            ("ANABRANCH_WORKER_STREAMS", "3", "1 to 2"),
            ("MXNET_GPU_WORKER_NSTREAMS", "two", "an integer"),
            ("ANABRANCH_MERGE", "none,h2d", "d2h"),
            ("ANABRANCH_MEMORY_LIMIT", "0.5", "100%"),
            ("ANABRANCH_MEMORY_LIMIT", "120%", "100%"),
            ("ANABRANCH_PINNED_LIMIT", "inf", "MiB"),
            ("ANABRANCH_WITHOUT", "vmm", "virtual-memory"),
            ("ANABRANCH_DEBUG_SYNC", "2", "true"),
            ("ANABRANCH_HOSTILE_SCHEDULE", "-1", "seed"),
            ("ANABRANCH_CPU_KERNELS", "cuda", "ptx"),
            ("ANABRANCH_CPU_CHECKS", "none", "bounds"),
            ("ANABRANCH_CPU_CHECKS", "races,,unset", "bounds"),
        ] {
            let message = read(&[(name, value)]).unwrap_err().to_string();
            assert!([name, value, accepted].iter().all(|part| message.contains(part)), "{message}");
        }
    }

    #[test]
    fn the_checks_of_the_cpu_are_those_that_are_listed() {
        for (value, races, unset) in [
            ("", true, true),
            ("All", true, true),
            (" BOUNDS\r", false, false),
            ("races", true, false),
            ("bounds , Unset", false, true),
            ("unset,races,bounds", true, true),
        ] {
            let checks = read(&[("ANABRANCH_CPU_CHECKS", value)]).unwrap().cpu_checks;
            assert_eq!(checks, CpuChecks { races, unset }, "{value}");
        }
    }

    #[test]
    fn mxnet_variable_counts_only_when_ours_is_unset() {
        let workers = |variables: &[(&str, &str)]| read(variables).unwrap().worker_streams;
        assert_eq!(workers(&[]), 2);
        for (value, expected) in [("-3", 1), ("0", 1), ("1", 1), ("2", 2), ("9", 2)] {
            assert_eq!(workers(&[("MXNET_GPU_WORKER_NSTREAMS", value)]), expected);
        }
        let both = [("MXNET_GPU_WORKER_NSTREAMS", "junk"), ("ANABRANCH_WORKER_STREAMS", "1")];
        assert_eq!(workers(&both), 1);
    }
}
