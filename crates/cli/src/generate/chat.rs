//! Turns prompts into a model's tokens, and its tokens into text.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anabranch_models::read_settings;
use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;

use super::template::Template;
use super::tokens::Tokens;

pub const TOKENIZER: &str = "tokenizer.json";
const CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const TEMPLATE: &str = "chat_template.jinja";
pub const OPTIONAL_FILES: [&str; 3] = [CONFIG, SPECIAL_TOKENS, TEMPLATE];

/// Several times the largest tokenisers.
const MAX_FILE_BYTES: u64 = 128 << 20;

pub struct Chat {
    tokens: Tokens,
    /// A base model has none.
    template: Option<Template>,
    /// The tokeniser's `eos_token`, which the model's own files may not name.
    pub end_token: Option<u32>,
}

impl Chat {
    pub fn load(folder: &Path) -> Result<Self> {
        let optional = |name| Some(folder.join(name)).filter(|path| path.exists());
        let json = |name| optional(name).map_or(Ok(Value::Null), read_settings);
        let config = json(CONFIG)?;
        let (name, source) = match optional(TEMPLATE) {
            Some(path) => (TEMPLATE, Some(read_text(&path)?)),
            None => {
                (CONFIG, template_in(&config).context(folder.join(CONFIG).display().to_string())?)
            }
        };
        let mut named = special_tokens(&json(SPECIAL_TOKENS)?);
        named.extend(special_tokens(&config));

        let (path, layout) = (folder.join(TOKENIZER), source.as_deref().unwrap_or_default());
        let tokens = Tokens::new(&read_text(&path)?, &config, named.values(), layout)
            .map_err(|error| anyhow!("{}: {error}", path.display()))?;
        let end_token = named.get("eos_token").and_then(|token| tokens.id(token));
        let template =
            source.map(|source| Template::new(&source, named)).transpose().with_context(|| {
                format!("{}: cannot read the chat template", folder.join(name).display())
            })?;
        if template.is_none() {
            note!("note: the model has no chat template, so it continues each prompt");
        }
        Ok(Self { tokens, template, end_token })
    }

    /// The tokens of a conversation in which a user has said `prompt`. Unless it `has_special_tokens`, all of it
    /// is plain text.
    pub fn encode(&self, prompt: &str, has_special_tokens: bool) -> Result<Vec<u32>> {
        let prompt = if has_special_tokens { prompt } else { &self.tokens.quote(prompt) };
        match &self.template {
            // A template writes the special tokens itself.
            Some(template) => self.tokens.encode(&template.render(prompt)?, false),
            None => self.tokens.encode(prompt, true),
        }
    }

    /// The text of some tokens, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokens.decode(tokens)
    }
}

/// A configuration has one template, or a list of named ones.
fn template_in(config: &Value) -> Result<Option<String>> {
    let template = match &config["chat_template"] {
        Value::Null => return Ok(None),
        Value::Array(list) => {
            list.iter().find(|it| it["name"] == "default").map(|it| &it["template"])
        }
        one => Some(one),
    };
    match template {
        Some(Value::String(source)) => Ok(Some(source.clone())),
        _ => bail!("`chat_template` must be text, or a list with a template named `default`"),
    }
}

/// `bos_token` and its kin, each of which is text or an object with a `content`.
fn special_tokens(config: &Value) -> BTreeMap<String, String> {
    let fields = config.as_object().into_iter().flatten().filter(|it| it.0.ends_with("_token"));
    let text = |token: &Value| Some(token.as_str().or(token["content"].as_str())?.to_owned());
    fields.filter_map(|(name, token)| Some((name.clone(), text(token)?))).collect()
}

fn read_text(path: &Path) -> Result<String> {
    let (mut text, name) = (String::new(), path.display());
    let read =
        File::open(path).and_then(|it| it.take(MAX_FILE_BYTES + 1).read_to_string(&mut text));
    let len = read.with_context(|| name.to_string())?;
    ensure!(len as u64 <= MAX_FILE_BYTES, "{name} is larger than {} MiB", MAX_FILE_BYTES >> 20);
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
