//! Finds a model's files, on disk or on the Hub.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anabranch_models::{LlamaConfig, read_settings};
use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::chat;
use crate::hub::{self, Hub};

/// The folder that `--model` names, or that of the download of that name.
pub fn locate(model: &Path) -> Result<PathBuf> {
    if model.is_dir() {
        return Ok(model.to_owned());
    }
    ensure!(!model.exists(), "{} is a file, but `--model` takes a folder", model.display());
    let Some(name) = model.to_str().filter(|name| hub::is_model_name(name)) else {
        bail!("{} is neither a folder nor a name such as {}", model.display(), hub::SMOLLM.name);
    };
    let hub = Hub::from_env()?;
    let folder =
        if name == hub::SMOLLM.name { hub.pinned(&hub::SMOLLM) } else { fetch(&hub, name) };
    folder.with_context(|| format!("cannot fetch {name} (`--model DIR` uses a local folder)"))
}

fn fetch(hub: &Hub, name: &str) -> Result<PathBuf> {
    let snapshot = hub.newest(name)?;
    let require = |file: &str| snapshot.get(file)?.with_context(|| format!("it has no {file}"));
    let config = require("config.json")?;
    snapshot.get("generation_config.json")?;
    // An unsupported model is refused before its weights are downloaded.
    LlamaConfig::read(config.parent().unwrap_or(&config))?;
    require(chat::TOKENIZER)?;
    for file in chat::OPTIONAL_FILES {
        snapshot.get(file)?;
    }
    if snapshot.get("model.safetensors")?.is_none() {
        let index = snapshot.get("model.safetensors.index.json")?;
        let index = read_settings(index.context("it has no safetensors weights")?)?;
        let files = index["weight_map"].as_object().into_iter().flat_map(|map| map.values());
        for shard in files.filter_map(Value::as_str).collect::<BTreeSet<_>>() {
            require(shard)?;
        }
    }
    Ok(snapshot.finish())
}
