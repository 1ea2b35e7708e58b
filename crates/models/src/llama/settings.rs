//! Reads a model's JSON files.

use std::fs::File;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::{LlamaError, Result};

const MAX_JSON_BYTES: u64 = 16 << 20;

/// Reads one of a model's JSON objects, such as `tokenizer_config.json`, of up to 16 MiB.
pub fn read_settings(path: impl AsRef<Path>) -> Result<Value> {
    Ok(Value::Object(Settings::read(path.as_ref().to_owned())?.fields))
}

/// Says why `text` is no JSON object, and quotes the place, since these files often have one long line.
fn describe(text: &str, error: &serde_json::Error) -> String {
    let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
    let near = line.char_indices().filter(|(at, _)| at.abs_diff(error.column()) <= 30);
    let near: String = near.map(|(_, character)| character).collect();
    let hint = match ["Infinity", "NaN"].into_iter().find(|word| near.contains(word)) {
        Some(word) => {
            format!(". Python writes {word}, but JSON has none; put a number or null there")
        }
        None => String::new(),
    };
    format!("not a JSON object: {error}, near `{}`{hint}", near.trim())
}

/// A JSON object, whose errors name the file and the setting. `null` counts as unset.
pub(super) struct Settings {
    path: PathBuf,
    prefix: String,
    pub fields: Map<String, Value>,
}

impl Settings {
    pub fn read(path: PathBuf) -> Result<Self> {
        let mut text = String::new();
        File::open(&path)
            .and_then(|file| file.take(MAX_JSON_BYTES + 1).read_to_string(&mut text))
            .map_err(|error| LlamaError::file(&path, error))?;
        if text.len() as u64 > MAX_JSON_BYTES {
            let reason = format!("the file is larger than {} MiB", MAX_JSON_BYTES >> 20);
            return Err(LlamaError::file(&path, reason));
        }
        let text = text.trim_start_matches('\u{feff}');
        let fields = serde_json::from_str(text)
            .map_err(|error| LlamaError::file(&path, describe(text, &error)))?;
        Ok(Self { path, prefix: String::new(), fields })
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.fields.get(name).filter(|value| !value.is_null())
    }

    /// The object under `name`, which is empty if it is unset.
    pub fn section(&self, name: &str) -> Result<Self> {
        let fields = self.get(name).map_or(Some(Map::new()), |value| value.as_object().cloned());
        let fields = fields.ok_or_else(|| self.refuse(name, "an object"))?;
        Ok(Self { path: self.path.clone(), prefix: format!("{name}."), fields })
    }

    pub fn integer(
        &self,
        name: &str,
        range: RangeInclusive<usize>,
        default: Option<usize>,
    ) -> Result<usize> {
        let whole = |value: &Value| value.as_f64().filter(|n| n.fract() == 0.0 && *n >= 0.0);
        let parse = |value| whole(value).map(|n| n as usize).filter(|n| range.contains(n));
        self.get(name).map_or(default, parse).ok_or_else(|| {
            self.refuse(name, format!("a whole number from {} to {}", range.start(), range.end()))
        })
    }

    pub fn real(
        &self,
        name: &str,
        range: RangeInclusive<f64>,
        default: Option<f64>,
    ) -> Result<f64> {
        let parse = |value: &Value| value.as_f64().filter(|number| range.contains(number));
        self.get(name).map_or(default, parse).ok_or_else(|| {
            self.refuse(name, format!("a number from {} to {}", range.start(), range.end()))
        })
    }

    /// One token or a list of them.
    pub fn tokens(&self, name: &str, vocabulary: usize) -> Result<Vec<u32>> {
        let Some(value) = self.get(name) else { return Ok(Vec::new()) };
        let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let token = |id: &Value| id.as_u64().filter(|&id| id < vocabulary as u64);
        let tokens: Option<_> = list.iter().map(|id| Some(token(id)? as u32)).collect();
        tokens.ok_or_else(|| self.refuse(name, format!("one or more tokens below {vocabulary}")))
    }

    /// Refuses each setting in `table` that is set, unless to a value that is listed for it.
    pub fn allow_only(&self, table: Value) -> Result<()> {
        for (name, allowed) in table.as_object().into_iter().flatten() {
            let allowed = allowed.as_array().map_or(&[][..], Vec::as_slice);
            let Some(value) = self.get(name) else { continue };
            let number = value.as_f64();
            if !allowed.iter().any(|it| it == value || number.is_some() && it.as_f64() == number) {
                let accepted = allowed.first().map_or("unset".into(), Value::to_string);
                return Err(self.refuse(name, format!("{accepted}: nothing else is supported")));
            }
        }
        Ok(())
    }

    pub fn refuse(&self, name: &str, accepted: impl Into<String>) -> LlamaError {
        let shown = |value: &Value| value.to_string().chars().take(200).collect();
        LlamaError::Setting {
            path: self.path.clone(),
            name: format!("{}{name}", self.prefix),
            value: self.get(name).map_or("missing".into(), shown),
            accepted: accepted.into(),
        }
    }
}
