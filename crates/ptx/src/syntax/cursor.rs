//! Splits text into tokens, with one token of lookahead.

use crate::error::{Checked, malformed};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Token<'a> {
    Name(&'a str),
    /// A word that follows a dot, such as a directive, a type or a modifier. It is without the dot.
    Dotted(&'a str),
    Number(&'a str),
    Quoted(&'a str),
    /// Any other character.
    Symbol(char),
    End,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Position {
    offset: usize,
    /// How many lines end before it.
    breaks: u32,
}

impl Position {
    /// In bytes from the start of the text.
    pub fn offset(self) -> usize {
        self.offset
    }

    pub fn line(self) -> u32 {
        self.breaks + 1
    }
}

#[derive(Clone)]
pub struct Cursor<'a> {
    text: &'a str,
    token: Token<'a>,
    start: Position,
    end: Position,
}

fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'$'
}

impl<'a> Cursor<'a> {
    /// `start` is the default, or came from a cursor over the same text.
    pub fn new(text: &'a str, start: Position) -> Self {
        let mut cursor = Self { text, token: Token::End, start, end: start };
        cursor.next();
        cursor
    }

    pub fn peek(&self) -> Token<'a> {
        self.token
    }

    /// Where the next token starts.
    pub fn position(&self) -> Position {
        self.start
    }

    pub fn next(&mut self) -> Token<'a> {
        self.skip_blanks();
        self.start = self.end;
        let rest = &self.text[self.end.offset..];
        let bytes = rest.as_bytes();
        let word_end =
            |from: usize| from + bytes[from..].iter().take_while(|&&b| is_word(b)).count();
        let (token, len) = match *bytes {
            [] => (Token::End, 0),
            [b'0'..=b'9', ..] => {
                let mut len = word_end(1);
                if bytes.get(len) == Some(&b'.') {
                    len = word_end(len + 1);
                }
                let is_decimal = bytes[..len - 1].iter().all(|b| b.is_ascii_digit() || *b == b'.');
                if is_decimal && matches!(bytes[len - 1..], [b'e' | b'E', b'+' | b'-', ..]) {
                    len = word_end(len + 1);
                }
                (Token::Number(&rest[..len]), len)
            }
            [b'.', first, ..] if is_word(first) => {
                let mut len = word_end(1);
                while bytes[len..].starts_with(b"::") {
                    len = word_end(len + 2);
                }
                (Token::Dotted(&rest[1..len]), len)
            }
            [first, ..] if is_word(first) || first == b'%' => {
                (Token::Name(&rest[..word_end(1)]), word_end(1))
            }
            [b'"', ..] => match rest[1..].find(['"', '\n']).map(|len| len + 1) {
                Some(end) if bytes[end] == b'"' => (Token::Quoted(&rest[1..end]), end + 1),
                _ => (Token::Symbol('"'), 1),
            },
            _ => rest.chars().next().map_or((Token::End, 0), |c| (Token::Symbol(c), c.len_utf8())),
        };
        self.end.offset += len;
        std::mem::replace(&mut self.token, token)
    }

    /// A comment that is never closed runs to the end of the text.
    fn skip_blanks(&mut self) {
        loop {
            let rest = &self.text[self.end.offset..];
            let len = match rest.as_bytes() {
                [b'\r', b'\n', ..] => 2,
                [b' ' | b'\t'..=b'\r' | 0, ..] => 1,
                [0xef, 0xbb, 0xbf, ..] => 3,
                [b'/', b'/', ..] => rest.find(['\n', '\r']).unwrap_or(rest.len()),
                [b'/', b'*', ..] => rest[2..].find("*/").map_or(rest.len(), |len| len + 4),
                _ => return,
            };
            let blank = &rest.as_bytes()[..len];
            let breaks = blank.iter().filter(|&&byte| byte == b'\n').count() as u32;
            self.end.breaks += breaks + u32::from(blank == b"\r");
            self.end.offset += len;
        }
    }

    /// Takes the next token if it is `token`.
    pub fn take(&mut self, token: Token) -> bool {
        let is_next = self.token == token;
        if is_next {
            self.next();
        }
        is_next
    }

    /// Takes the next token if it is this character.
    pub fn skip(&mut self, symbol: char) -> bool {
        self.take(Token::Symbol(symbol))
    }

    pub fn expect(&mut self, symbol: char) -> Checked {
        if self.skip(symbol) { Ok(()) } else { self.expected(&format!("`{symbol}`")) }
    }

    pub fn name(&mut self) -> Checked<&'a str> {
        let Token::Name(name) = self.token else { return self.expected("a name") };
        self.next();
        Ok(name)
    }

    /// Takes the next token if it is dotted.
    pub fn dotted(&mut self) -> Option<&'a str> {
        let Token::Dotted(word) = self.token else { return None };
        self.next();
        Some(word)
    }

    /// Skips to the end of a statement, or of a block in braces.
    pub fn skip_past(&mut self, end: char) -> Checked {
        let mut depth = 0usize;
        loop {
            match self.token {
                Token::End => return self.expected(&format!("`{end}`")),
                Token::Symbol('{') => depth += 1,
                Token::Symbol('}') => depth = depth.saturating_sub(1),
                _ => {}
            }
            if self.next() == Token::Symbol(end) && depth == 0 {
                return Ok(());
            }
        }
    }

    pub fn expected<T>(&self, what: &str) -> Checked<T> {
        let found = match self.token {
            Token::End => "the end of the text".into(),
            _ => format!("`{:.80}`", &self.text[self.start.offset..self.end.offset]),
        };
        malformed(format!("expected {what}, but found {found}"))
    }
}
