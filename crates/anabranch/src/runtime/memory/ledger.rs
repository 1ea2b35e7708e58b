//! Which arrays hold a pool's memory, and where they were made.

use std::collections::HashMap;
use std::sync::Arc;

use crate::base::error::Call;
use crate::base::memory_report::{LiveArrays, MemoryReport};
use crate::base::sync::{Mutex, Rank};

/// The live arrays of one pool, by address.
pub(crate) struct Ledger(Mutex<HashMap<usize, Entry>>);

struct Entry {
    bytes: usize,
    origin: Call,
    name: Option<Arc<str>>,
}

impl Ledger {
    pub fn new() -> Self {
        Self(Mutex::new(Rank::Leaf, HashMap::new()))
    }

    /// Adds an array, or renames it.
    #[cold]
    pub fn enter(&self, address: usize, bytes: usize, origin: Call, name: Option<Arc<str>>) {
        self.0.lock().insert(address, Entry { bytes, origin, name });
    }

    #[cold]
    pub fn remove(&self, address: usize) {
        self.0.lock().remove(&address);
    }

    pub fn report(&self) -> MemoryReport {
        let mut counts = HashMap::<_, usize>::new();
        for Entry { bytes, origin, name } in self.0.lock().values() {
            *counts.entry((*bytes, name.clone(), origin.name, origin.location)).or_default() += 1;
        }
        let mut rows = Vec::new();
        for ((bytes, name, operation, place), count) in counts {
            let name = name.map(|name| name.to_string());
            rows.push(LiveArrays { count, bytes, name, operation, location: place.in_rust, place });
        }
        MemoryReport::new(rows)
    }
}
