//! The checks, and the kinds of report that each makes.

use std::str::FromStr;

macro_rules! named {
    ($(#[$doc:meta])* $type:ident { $($(#[$about:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $type { $($(#[$about])* $variant,)* }

        impl $type {
            /// Every one.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The word for it in settings and reports.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

named! {
    /// A group of reports that can be turned off.
    Check {
        /// Operations that nothing orders.
        Order = "order",
        /// The host's use of memory that the device is using.
        Host = "host",
        /// Addresses that may not be used.
        Memory = "memory",
        /// Races and barriers within a kernel.
        Races = "races",
        /// Values that were never set.
        Unset = "unset",
        /// Failed assertions, and other ways in which a kernel aborts.
        Traps = "traps",
    }
}

named! {
    /// What a report is about.
    Kind {
        /// Two operations touch the same bytes, one writes, and nothing orders them.
        Unordered = "unordered",
        /// The host touches memory while an operation that it has not waited for uses it.
        HostAccess = "host-access",
        /// Memory is used after it was freed.
        UseAfterFree = "use-after-free",
        /// The device is given an address that is in no memory that it can reach.
        HostPointer = "host-pointer",
        /// The host reads or writes device memory.
        DevicePointer = "device-pointer",
        /// An access overruns its memory.
        OutOfBounds = "out-of-bounds",
        /// An address is not a multiple of the size of the access.
        Misaligned = "misaligned",
        /// A kernel writes memory that it may only read.
        ReadOnly = "read-only",
        /// Two threads of one kernel race.
        Race = "race",
        /// Not all the threads of a barrier, shuffle or vote reach it.
        Barrier = "barrier",
        /// A value that was never set decides something, or a result of it reaches the host.
        UnsetValue = "unset-value",
        /// A kernel aborts.
        Trap = "trap",
    }
}

impl Kind {
    /// The check that makes reports of this kind.
    pub fn check(self) -> Check {
        match self {
            Self::Unordered => Check::Order,
            Self::HostAccess => Check::Host,
            Self::UseAfterFree | Self::HostPointer | Self::DevicePointer => Check::Memory,
            Self::OutOfBounds | Self::Misaligned | Self::ReadOnly => Check::Memory,
            Self::Race | Self::Barrier => Check::Races,
            Self::UnsetValue => Check::Unset,
            Self::Trap => Check::Traps,
        }
    }
}

/// A set of checks. The default has all.
///
/// It is written as a list with commas, such as `order,host`. `all` and `none` are sets, and `no-unset`
/// takes a check away. A list that starts by taking one away starts from all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Checks(u8);

impl Default for Checks {
    fn default() -> Self {
        Self((1 << Check::ALL.len()) - 1)
    }
}

impl Checks {
    /// Whether the set has this check.
    pub fn has(self, check: Check) -> bool {
        self.0 >> check as u8 & 1 == 1
    }
}

impl FromStr for Checks {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let bit = |word: &str| match Check::ALL.iter().find(|check| check.name() == word) {
            Some(&check) => Ok(1 << check as u8),
            None => {
                let names: Vec<_> = Check::ALL.iter().map(|check| check.name()).collect();
                Err(format!("there is no check `{word}`; choose from {}", names.join(", ")))
            }
        };
        let (all, list) = (Self::default().0, list.to_ascii_lowercase());
        let mut set = if list.trim_start().starts_with("no-") { all } else { 0 };
        for word in list.split(',').map(str::trim) {
            set = match (word, word.strip_prefix("no-")) {
                ("all", _) => all,
                ("none", _) => 0,
                (_, Some(word)) => set & !bit(word)?,
                _ => set | bit(word)?,
            };
        }
        Ok(Self(set))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_add_and_take_away() {
        let names = |list: &str| {
            let checks: Checks = list.parse().unwrap();
            let chosen = Check::ALL.iter().filter(|&&check| checks.has(check));
            chosen.map(|check| check.name()).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(names("Host, ORDER"), "order host");
        assert_eq!(names("no-unset,no-races"), "order host memory traps");
        assert_eq!(names("all,no-order"), "host memory races unset traps");
        assert_eq!(names("none"), "");
        assert!("order,speed".parse::<Checks>().unwrap_err().contains("`speed`"));
    }
}
