//! The file that lists known reports.

use std::path::Path;
use std::str::FromStr;

use crate::{Check, Kind};

/// Rules, one on each line, of the form `KIND:PATTERN`. A word that starts with `#` starts a comment.
///
/// `KIND` is a [`Kind`], a [`Check`] or `*`, in any letter case. The pattern is compared with each kernel, call,
/// function and `file:line` in the report. It must match whole words there, and `*` stands for any text. Spaces
/// count only between words.
#[derive(Clone, Debug, Default)]
pub struct Suppressions(Vec<(String, String)>);

impl Suppressions {
    /// Reads a file. The error names it.
    pub fn read(path: &Path) -> Result<Self, String> {
        let text = std::fs::read_to_string(path).map_err(|error| error.to_string());
        text.and_then(|text| text.parse()).map_err(|why| format!("{}: {why}", path.display()))
    }

    /// Whether a rule covers a report of this kind that mentions these names and places.
    pub fn cover(&self, kind: Kind, names: &[&str]) -> bool {
        self.0.iter().any(|(word, pattern)| {
            ["*", kind.name(), kind.check().name()].contains(&word.as_str())
                && names.iter().any(|name| occurs(pattern, &tight(name)))
        })
    }
}

fn is_in_word(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || *byte == b'_'
}

/// The text with one space between words, and none elsewhere.
fn tight(text: &str) -> String {
    text.split_whitespace().fold(String::new(), |all, next| {
        let ends = [all.as_bytes().last(), next.as_bytes().first()];
        let is_gap = ends.iter().all(|end| end.is_some_and(is_in_word));
        all + if is_gap { " " } else { "" } + next
    })
}

/// Whether `pattern` matches a part of `text` that neither starts nor ends within a word.
fn occurs(pattern: &str, text: &str) -> bool {
    let (pattern, text) = (pattern.as_bytes(), text.as_bytes());
    let in_word = |at: usize| text.get(at).is_some_and(is_in_word);
    let is_edge = |at: usize| !(in_word(at.wrapping_sub(1)) && in_word(at));
    // For each position in the text: whether a match of the pattern so far can end there.
    let mut ends: Vec<bool> = (0..=text.len()).map(is_edge).collect();
    for &wanted in pattern {
        if wanted == b'*' {
            (1..ends.len()).for_each(|at| ends[at] |= ends[at - 1]);
        } else {
            (1..ends.len()).rev().for_each(|at| ends[at] = ends[at - 1] && text[at - 1] == wanted);
            ends[0] = false;
        }
    }
    (0..ends.len()).any(|at| ends[at] && is_edge(at))
}

impl FromStr for Suppressions {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let kinds = Kind::ALL.iter().map(|kind| kind.name());
        let words: Vec<_> =
            kinds.chain(Check::ALL.iter().map(|check| check.name())).chain(["*"]).collect();
        let rule = |(line, number): (String, usize)| {
            let parts = line.split_once(':').filter(|(_, pattern)| !pattern.is_empty());
            let unlike = || format!("line {number}: expected KIND:PATTERN, not `{line}`");
            let (word, pattern) = parts.ok_or_else(unlike)?;
            let known = words.iter().find(|known| known.eq_ignore_ascii_case(word.trim()));
            let unknown = || {
                let words = words.join(", ");
                format!("line {number}: `{word}` is no kind of report; choose from {words}")
            };
            Ok((known.ok_or_else(unknown)?.to_string(), tight(pattern)))
        };
        let bare = |line: &str| {
            let words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
            words.collect::<Vec<_>>().join(" ")
        };
        // Some editors start a file with a byte-order mark.
        let lines = text.trim_start_matches('\u{feff}').lines().map(bare).zip(1..);
        let rules = lines.filter(|(line, _)| !line.is_empty());
        rules.map(rule).collect::<Result<_, _>>().map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_match_whole_words_of_their_kind() {
        let rules: Suppressions =
            "# known\n\nrace: train.cu:12\nmemory:fused_*3\n".parse().unwrap();
        assert!(rules.cover(Kind::Race, &["scale", "/src/train.cu:12"]));
        assert!(!rules.cover(Kind::Race, &["/src/train.cu:120", "pretrain.cu:12"]));
        assert!(!rules.cover(Kind::Barrier, &["train.cu:12"]));
        assert!(rules.cover(Kind::UseAfterFree, &["fused_kernel3<float>"]));
        assert!(!rules.cover(Kind::UseAfterFree, &["fused_kernel32"]));
    }

    #[test]
    fn spacing_line_ends_and_the_case_of_a_kind_do_not_matter() {
        let text = "\u{feff}\tRACE : a.cu : 7  # known\r\n\r\nUnset-Value:f<unsigned   int,4>\r\n";
        let rules: Suppressions = text.parse().unwrap();
        assert!(rules.cover(Kind::Race, &["a.cu:7 (inlined from b.h:3)"]));
        assert!(!rules.cover(Kind::Race, &["A.cu:7"]));
        assert!(rules.cover(Kind::UnsetValue, &["f<unsigned int, 4>"]));
        assert!(!rules.cover(Kind::UnsetValue, &["f<unsignedint, 4>"]));
    }

    #[test]
    fn a_bad_line_is_named() {
        assert!("race:a\nrice:b".parse::<Suppressions>().unwrap_err().starts_with("line 2"));
        assert!("race:".parse::<Suppressions>().unwrap_err().contains("KIND:PATTERN"));
    }
}
