//! Gives PTX a form that NVIDIA's assembler and the CPU's machine read alike.
//!
//! The assembler refuses any byte outside ASCII, even in a comment. Editors and compilers put such bytes in
//! comments and file names, where they mean nothing, so they are replaced there.

use std::borrow::Cow;

use crate::base::error::{ErrorKind, Outcome};

#[derive(Clone, Copy, PartialEq)]
enum Within {
    Code,
    LineComment,
    BlockComment,
    /// A string has no escapes.
    String,
}

/// The text as printable ASCII, tabs and line feeds, with the same lines and no byte-order mark or terminator.
/// Fails if any other character is part of the code itself.
pub(super) fn clean<'a>(kernel: &str, text: &'a str) -> Outcome<Cow<'a, str>> {
    let text = text.trim_start_matches('\u{feff}').trim_end_matches('\0');
    let is_plain = |character| matches!(character, ' '..='~' | '\t' | '\n');
    if text.bytes().map(char::from).all(is_plain) {
        return Ok(text.into());
    }
    let (mut cleaned, mut within) = (String::with_capacity(text.len()), Within::Code);
    let mut rest = text.chars().peekable();
    while let Some(mut character) = rest.next() {
        if character == '\r' {
            rest.next_if_eq(&'\n');
            character = '\n';
        }
        let mut second = None;
        let mut is_followed_by = |next| {
            second = rest.next_if_eq(&next);
            second.is_some()
        };
        within = match (within, character) {
            (Within::Code, '/') if is_followed_by('/') => Within::LineComment,
            (Within::Code, '/') if is_followed_by('*') => Within::BlockComment,
            (Within::Code, '"') => Within::String,
            (Within::BlockComment, '*') if is_followed_by('/') => Within::Code,
            (Within::LineComment, '\n') | (Within::String, '"' | '\n') => Within::Code,
            _ => within,
        };
        cleaned.push(match character {
            _ if is_plain(character) => character,
            _ if within != Within::Code => '?',
            // A vertical tab, a form feed, the end-of-file mark of DOS, and the mark of a file that was appended.
            '\x0b' | '\x0c' | '\x1a' | '\u{feff}' => ' ',
            _ => {
                let (line, code) = (cleaned.matches('\n').count() + 1, u32::from(character));
                let log = format!(
                    "PTX line {line}: the character U+{code:04X} may only be in a comment or a string"
                );
                return Err(ErrorKind::Compile { kernel: kernel.into(), log }.into());
            }
        });
        cleaned.extend(second);
    }
    Ok(cleaned.into())
}

#[cfg(test)]
mod tests {
    use super::clean;

    #[test]
    fn odd_characters_are_replaced_where_they_mean_nothing() {
        for (text, cleaned) in [
            ("\u{feff}a;\r\nb;\rc;\n\0", "a;\nb;\nc;\n"),
            ("a; // é\u{2028}\rb;", "a; // ??\nb;"),
            ("/*/ é\n\0 **/ a;\x0c", "/*/ ?\n? **/ a; "),
            (".file 1 \"C:\\é//\\\" // ü", ".file 1 \"C:\\?//\\\" // ?"),
        ] {
            assert_eq!(clean("k", text).unwrap(), cleaned);
        }
    }

    #[test]
    fn one_in_the_code_is_refused_with_its_line() {
        for text in ["// é\r\n/* */ é", "\"//\"\n\u{a0}", "\n\0a"] {
            let message = clean("k", text).unwrap_err().to_string();
            assert!(message.contains("PTX line 2: the character U+00"), "{message}");
        }
    }
}
