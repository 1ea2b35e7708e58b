//! The table of the arrays that hold a pool's memory.

use std::cmp::Reverse;
use std::fmt;
use std::panic::Location;

use super::error::Place;

/// How many rows a report displays.
const SHOWN: usize = 10;

/// The live arrays of one pool. It displays as a table of the ten rows that hold most.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemoryReport(Vec<LiveArrays>);

/// Arrays of one size and name that were made at one place.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LiveArrays {
    /// How many there are.
    pub count: usize,
    /// The size of each.
    pub bytes: usize,
    /// Their [name](crate::Array::set_name).
    pub name: Option<String>,
    /// The call that made them, such as `"zeros"`. A graph's temporaries are one array, made by
    /// `"capture"`.
    pub operation: &'static str,
    /// Where the program made that call.
    pub location: &'static Location<'static>,
    pub(crate) place: Place,
}

impl MemoryReport {
    pub(crate) fn new(mut rows: Vec<LiveArrays>) -> Self {
        rows.sort_by_cached_key(|row| (Reverse(row.total()), row.place, row.name.clone()));
        Self(rows)
    }

    /// Every row, starting with the one that holds most.
    pub fn arrays(&self) -> &[LiveArrays] {
        &self.0
    }
}

impl LiveArrays {
    fn total(&self) -> usize {
        self.count * self.bytes
    }
}

impl fmt::Display for MemoryReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_empty() { "no live arrays" } else { "largest live arrays:" })?;
        let (shown, rest) = self.0.split_at(self.0.len().min(SHOWN));
        for row @ LiveArrays { count, bytes, name, operation, place, .. } in shown {
            write!(f, "\n  {:>10}  ", size(row.total()))?;
            if *count > 1 {
                write!(f, "{count} × {}, ", size(*bytes))?;
            }
            name.iter().try_for_each(|name| write!(f, "{name:?}, "))?;
            write!(f, "made by `{operation}` at {place}")?;
        }
        if !rest.is_empty() {
            let count: usize = rest.iter().map(|row| row.count).sum();
            write!(f, "\n  {:>10}  {count} more", size(rest.iter().map(LiveArrays::total).sum()))?;
        }
        Ok(())
    }
}

fn size(bytes: usize) -> String {
    match (bytes.max(1).ilog2() / 10).min(3) {
        0 => format!("{bytes} B"),
        power => {
            let unit = ["KiB", "MiB", "GiB"][power as usize - 1];
            format!("{:.1} {unit}", bytes as f64 / f64::from(1 << (10 * power)))
        }
    }
}
