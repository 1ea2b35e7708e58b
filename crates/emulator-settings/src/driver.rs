//! The versions of CUDA that the driver can claim, and the functions that each has.

use std::fmt;
use std::str::FromStr;

/// A version of CUDA, as 1000 × major + 10 × minor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32);

impl Version {
    /// The newest version whose functions we know.
    pub const DEFAULT: Self = Self(13_000);

    fn of(text: &str) -> Option<Self> {
        let (major, minor) = text.split_once('.').unwrap_or((text, "0"));
        let minor = minor.parse().ok().filter(|&minor: &u32| minor < 10)?;
        Some(Self(1000 * u32::from(major.parse::<u8>().ok()?) + 10 * minor))
    }

    /// The folder beside the emulator that has this version's `libcuda.so.1`, if that lacks some functions.
    pub fn folder(self) -> Option<String> {
        (self < Self::DEFAULT).then(|| format!("cuda-{self}"))
    }
}

impl FromStr for Version {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let version = Self::of(text).filter(|version| matches!(version.0 / 1000, 12 | 13));
        version.ok_or_else(|| format!("expected a version of CUDA from 12.0 to 13.9, not `{text}`"))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}.{}", self.0 / 1000, self.0 % 1000 / 10)
    }
}

/// One revision of one of the driver's functions.
pub struct DriverFunction {
    /// The version that brought it.
    pub since: Version,
    /// Its symbol without the prefix `cu`.
    name: &'static str,
    /// What its symbol for per-thread default streams adds to that.
    suffix: &'static str,
}

impl DriverFunction {
    /// All of them, the oldest first.
    pub fn all() -> impl Iterator<Item = Self> {
        let lines = include_str!("driver.txt").lines().filter(|line| !line.starts_with('#'));
        let mut since = Version(0);
        lines.flat_map(str::split_whitespace).filter_map(move |word| {
            if let Some(version) = Version::of(word) {
                since = version;
                return None;
            }
            let name = word.trim_end_matches(['+', '*']);
            let suffix = match &word[name.len()..] {
                "+" => "_ptsz",
                "*" => "_ptds",
                _ => "",
            };
            Some(Self { since, name, suffix })
        })
    }

    /// Whether it is a revision of the function with this name.
    pub fn is_revision_of(&self, name: &str) -> bool {
        name.strip_prefix("cu") == self.name.split('_').next()
    }

    /// The name under which the library exports it.
    pub fn symbol(&self, is_per_thread: bool) -> String {
        format!("cu{}{}", self.name, if is_per_thread { self.suffix } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_read_and_written() {
        assert_eq!("12.4".parse(), Ok(Version(12_040)));
        assert_eq!("13".parse::<Version>().unwrap().to_string(), "13.0");
        for text in ["", "11.8", "14.0", "12.10", "12.0.1", "12000", "twelve"] {
            assert!(text.parse::<Version>().is_err(), "{text}");
        }
    }

    #[test]
    fn revisions_come_in_order() {
        let own = DriverFunction::all().filter(|one| one.is_revision_of("cuMemcpyHtoD"));
        let found: Vec<_> = own.map(|one| (one.since.0, one.symbol(true))).collect();
        assert_eq!(found, [(2000, "cuMemcpyHtoD".into()), (3020, "cuMemcpyHtoD_v2_ptds".into())]);
    }
}
