//! Prints each image's result as it arrives.

use std::fmt::Display;

use anyhow::Result;
use serde_json::to_string;

use crate::labels::{self, Prediction};

const TOP: usize = 5;

pub struct Report {
    json: bool,
    printed: usize,
    failed: usize,
}

impl Report {
    pub fn new(json: bool) -> Self {
        Self { json, printed: 0, failed: 0 }
    }

    pub fn fail(&mut self, image: &str, cause: impl Display) {
        note!("error: {image}: {cause}");
        self.failed += 1;
    }

    pub fn add(&mut self, image: &str, logits: &[f32]) -> Result<()> {
        if !logits.iter().all(|logit| logit.is_finite()) {
            self.fail(image, "the network overflowed: its output is not finite");
            return Ok(());
        }
        let top = labels::top(logits, TOP);
        let first = self.printed == 0;
        self.printed += 1;
        if self.json {
            // Not through `Value`, which would print each `f32` with the digits of an `f64`.
            let top = top.iter().map(to_json).collect::<Result<Vec<_>>>()?.join(",");
            let (image, logits) = (to_string(image)?, to_string(logits)?);
            let before = if first { '[' } else { ',' };
            return out!(r#"{before}{{"image":{image},"top":[{top}],"logits":{logits}}}"#);
        }
        out!("{}{image}", if first { "" } else { "\n" })?;
        top.iter().try_for_each(|best| out!("  {:5.1}%  {}", 100.0 * best.probability, best.label))
    }

    /// Returns how many images failed.
    pub fn finish(self) -> Result<usize> {
        if self.json {
            out!("{}]", if self.printed == 0 { "[" } else { "" })?;
        }
        Ok(self.failed)
    }
}

fn to_json(Prediction { index, label, probability }: &Prediction) -> Result<String> {
    let (label, probability) = (to_string(label)?, to_string(probability)?);
    Ok(format!(r#"{{"index":{index},"label":{label},"probability":{probability}}}"#))
}
