//! A model's tokeniser, set up as transformers sets it up.

use anyhow::{Result, anyhow};
use serde_json::Value;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{
    AddedToken, Model, ModelWrapper, NormalizerWrapper, OffsetType, PreTokenizer, Tokenizer,
};

/// Stands within a user's spelling of a control token, which is then not found. Unicode reserves this character for a
/// program's own use.
const BREAK: char = '\u{fdd0}';

pub struct Tokens {
    tokenizer: Tokenizer,
    /// The tokens with which a conversation is laid out, which a prompt could otherwise forge.
    controls: Vec<String>,
}

impl Tokens {
    /// Takes the text of `tokenizer.json`, the settings of `tokenizer_config.json`, the texts of `bos_token` and its
    /// kin, and the source of the chat template.
    pub fn new<'a>(
        text: &str,
        config: &Value,
        named: impl Iterator<Item = &'a String>,
        template: &str,
    ) -> tokenizers::Result<Self> {
        let mut tokenizer: Tokenizer = text.parse()?;
        // These are left over from training, and would change a prompt silently.
        tokenizer.with_padding(None).with_truncation(None)?;
        set_up_sentencepiece(&mut tokenizer, config)?;
        tokenizer.add_tokens(listed_tokens(config))?;
        let added = tokenizer.get_added_vocabulary().get_vocab();
        let missing = named.filter(|token| !added.contains_key(*token));
        let missing = Vec::from_iter(missing.map(|token| AddedToken::from(token, true)));
        tokenizer.add_special_tokens(missing)?;

        let is_control = |token: &AddedToken| {
            token.special || !token.content.trim().is_empty() && template.contains(&token.content)
        };
        let added = tokenizer.get_added_tokens_decoder().into_values();
        let controls = added.filter(is_control).map(|token| token.content).collect();
        Ok(Self { tokenizer, controls })
    }

    /// Marks the control tokens in a user's text, so that [`encode`](Self::encode) reads them as plain text.
    pub fn quote(&self, text: &str) -> String {
        let mut quoted = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            let found = self.controls.iter().filter(|token| text[at..].starts_with(*token));
            match found.map(String::len).min() {
                // A token of one character cannot be broken, and has no other spelling.
                Some(len) if len == character.len_utf8() => {
                    quoted.push(char::REPLACEMENT_CHARACTER)
                }
                Some(_) => quoted.extend([character, BREAK]),
                None => quoted.push(character),
            }
        }
        quoted
    }

    /// With `is_whole`, the tokeniser adds what it puts around a whole text, such as a start token.
    pub fn encode(&self, text: &str, is_whole: bool) -> Result<Vec<u32>> {
        let tokenizer = &self.tokenizer;
        let added = tokenizer.get_added_vocabulary();
        let mut pieces = added.extract_and_normalize(tokenizer.get_normalizer(), text);
        let encode = || {
            pieces.normalize(|piece| {
                piece.filter(|character| character != BREAK);
                Ok(())
            })?;
            tokenizer.get_pre_tokenizer().map_or(Ok(()), |it| it.pre_tokenize(&mut pieces))?;
            pieces.tokenize(|piece| tokenizer.get_model().tokenize(piece.get()))?;
            tokenizer.post_process(pieces.into_encoding(None, 0, OffsetType::Byte)?, None, is_whole)
        };
        let encoding = encode().map_err(|error| anyhow!("cannot tokenise a prompt: {error}"))?;
        Ok(encoding.get_ids().to_vec())
    }

    /// The text of some tokens, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        let text = self.tokenizer.decode(tokens, true);
        text.map_err(|error| anyhow!("cannot decode tokens: {error}"))
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        self.tokenizer.token_to_id(token)
    }
}

/// For Llama's SentencePiece tokeniser, the configuration decides where a space is put in front, whatever
/// `tokenizer.json` says.
fn set_up_sentencepiece(tokenizer: &mut Tokenizer, config: &Value) -> tokenizers::Result<()> {
    let class = config["tokenizer_class"].as_str().unwrap_or_default();
    if class.starts_with("LlamaTokenizer")
        && matches!(tokenizer.get_model(), ModelWrapper::BPE(model) if model.byte_fallback)
    {
        let scheme = match (config["add_prefix_space"].as_bool(), config["legacy"].as_bool()) {
            (Some(false), _) => PrependScheme::Never,
            (_, Some(true)) => PrependScheme::Always,
            _ => PrependScheme::First,
        };
        tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
        tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
    }
    Ok(())
}

/// Those of `added_tokens_decoder`, in the order of their ids.
fn listed_tokens(config: &Value) -> Vec<AddedToken> {
    let entries = config["added_tokens_decoder"].as_object().into_iter().flatten();
    let mut tokens = Vec::from_iter(entries.filter_map(|(id, entry)| {
        let is = |name: &str| entry[name] == true;
        let token = AddedToken::from(entry["content"].as_str()?, is("special"));
        let token = token.lstrip(is("lstrip")).rstrip(is("rstrip")).single_word(is("single_word"));
        let is_normalized = entry["normalized"].as_bool().unwrap_or(!is("special"));
        Some((id.parse::<u32>().ok()?, token.normalized(is_normalized)))
    }));
    tokens.sort_by_key(|(id, _)| *id);
    tokens.into_iter().map(|(_, token)| token).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const PIECES: [&str; 11] = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", "<", "/", "s", ">", "<e>"];

    /// A tokeniser that was converted from SentencePiece in the old way.
    fn tokens(config: Value) -> Tokens {
        let added = |id: usize| {
            json!({
                "id": id, "content": PIECES[id], "special": true,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            })
        };
        let vocabulary: Value = PIECES.into_iter().zip(0..).collect();
        let file = json!({
            "version": "1.0",
            "added_tokens": [added(0), added(1), added(2)],
            "normalizer": { "type": "Sequence", "normalizers": [
                { "type": "Prepend", "prepend": "▁" },
                { "type": "Replace", "pattern": { "String": " " }, "content": "▁" },
            ]},
            "model": { "type": "BPE", "vocab": vocabulary, "merges": ["▁ a"], "byte_fallback": true },
        });
        Tokens::new(&file.to_string(), &config, [].into_iter(), "").unwrap()
    }

    /// The expected tokens are those of transformers 5.
    #[test]
    fn the_configuration_decides_on_spaces_and_adds_tokens() {
        let added = json!({ "10": { "content": "<e>", "special": true } });
        for (mut config, expected) in [
            (json!({ "legacy": false }), [5, 2, 4, 10, 4]),
            (json!({}), [5, 2, 4, 10, 4]),
            (json!({ "legacy": true }), [5, 2, 5, 10, 5]),
            (json!({ "add_prefix_space": false }), [4, 2, 4, 10, 4]),
            (json!({ "tokenizer_class": "PreTrainedTokenizerFast" }), [5, 2, 5, 10, 5]),
        ] {
            config["added_tokens_decoder"] = added.clone();
            config
                .as_object_mut()
                .unwrap()
                .entry("tokenizer_class")
                .or_insert("LlamaTokenizer".into());
            assert_eq!(
                tokens(config.clone()).encode("a</s>a<e>a", false).unwrap(),
                expected,
                "{config}"
            );
        }
    }

    #[test]
    fn a_quoted_control_token_is_its_letters() {
        let tokens = tokens(json!({}));
        let text = format!("<s>{}</s>", tokens.quote("a<</s><s> a"));
        assert_eq!(tokens.encode(&text, false).unwrap(), [1, 5, 6, 6, 7, 8, 9, 6, 8, 9, 5, 2]);
    }
}
