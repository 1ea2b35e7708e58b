//! The file that lists known reports.

use std::path::Path;
use std::str::FromStr;

use crate::{Check, Kind};

/// Rules, one on each line, of the form `KIND:PATTERN`. A line that starts with `#` is a comment.
///
/// `KIND` is a [`Kind`], a [`Check`] or `*`. The pattern is compared with each kernel, call, function and
/// `file:line` in the report. It must match whole words there, and `*` stands for any text.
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
                && names.iter().any(|name| occurs(pattern, name))
        })
    }
}

/// Whether `pattern` matches a part of `text` that neither starts nor ends within a word.
fn occurs(pattern: &str, text: &str) -> bool {
    let (pattern, text) = (pattern.as_bytes(), text.as_bytes());
    let in_word = |at: usize| text.get(at).is_some_and(|c| c.is_ascii_alphanumeric() || *c == b'_');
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
        let rule = |(line, number): (&str, usize)| match line.split_once(':') {
            Some((word, _)) if !words.contains(&word.trim()) => Err(format!(
                "line {number}: `{word}` is no kind of report; choose from {}",
                words.join(", ")
            )),
            Some((word, pattern)) if !pattern.is_empty() => {
                Ok((word.trim().into(), pattern.trim().into()))
            }
            _ => Err(format!("line {number}: expected KIND:PATTERN, not `{line}`")),
        };
        let lines = text.lines().map(str::trim).zip(1..);
        let rules = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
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
    fn a_bad_line_is_named() {
        assert!("race:a\nrice:b".parse::<Suppressions>().unwrap_err().starts_with("line 2"));
        assert!("race:".parse::<Suppressions>().unwrap_err().contains("KIND:PATTERN"));
    }
}
