//! As much of each engine's SQL as tells code from comments and from text.

use std::ops::Range;

use memchr::{memchr, memchr2, memmem};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dialect {
    Postgres,
    MySql,
}

#[derive(Clone, Copy, Debug)]
pub struct Syntax {
    pub dialect: Dialect,
    /// A backslash escapes the next character in a plain string. A setting of the session decides that.
    pub has_escapes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Space,
    Comment,
    /// One end of a comment that MySQL runs, such as `/*!80000`.
    VersionMark,
    Word,
    QuotedName,
    Text,
    Symbol,
}

fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | 0x80..)
}

fn run_of(text: &[u8], belongs: impl Fn(u8) -> bool) -> usize {
    text.iter().position(|byte| !belongs(*byte)).unwrap_or(text.len())
}

impl Syntax {
    /// The token that `text` starts with, and its length. `None` if its closing quote has yet to come.
    pub fn first_token(self, text: &[u8]) -> Option<(Kind, usize)> {
        use Dialect::{MySql, Postgres};
        Some(match (self.dialect, text) {
            (_, [first, ..]) if first.is_ascii_whitespace() => {
                (Kind::Space, run_of(text, |byte| byte.is_ascii_whitespace()))
            }
            (Postgres, [b'-', b'-', ..]) | (MySql, [b'-', b'-', ..=b' ', ..] | [b'#', ..]) => {
                (Kind::Comment, memchr(b'\n', text).unwrap_or(text.len()))
            }
            // MariaDB begins a dump with one that no server runs.
            (MySql, [b'/', b'*', b'!', rest @ ..]) if !rest.starts_with(b"999999") => {
                (Kind::VersionMark, 3 + run_of(rest, |byte| byte.is_ascii_digit()))
            }
            (MySql, [b'*', b'/', ..]) => (Kind::VersionMark, 2),
            (MySql, [b'/', b'*', rest @ ..]) => (Kind::Comment, 4 + memmem::find(rest, b"*/")?),
            (Postgres, [b'/', b'*', ..]) => (Kind::Comment, nested_comment(text)?),
            (_, [b'\'', ..]) | (MySql, [b'"', ..]) => (Kind::Text, quoted(text, self.has_escapes)?),
            (Postgres, [b'"', ..]) | (MySql, [b'`', ..]) => {
                (Kind::QuotedName, quoted(text, false)?)
            }
            (Postgres, [b'E' | b'e', b'\'', ..]) => (Kind::Text, 1 + quoted(&text[1..], true)?),
            (Postgres, [b'$', rest @ ..]) => {
                let tag = run_of(rest, |byte| byte != b'$' && is_in_word(byte));
                if rest.get(tag) != Some(&b'$') || rest[0].is_ascii_digit() {
                    return Some((Kind::Symbol, 1));
                }
                let (quote, body) = text.split_at(tag + 2);
                (Kind::Text, 2 * quote.len() + memmem::find(body, quote)?)
            }
            (_, [first, ..]) if is_in_word(*first) => (Kind::Word, run_of(text, is_in_word)),
            (_, [_, ..]) => (Kind::Symbol, 1),
            (_, []) => return None,
        })
    }

    /// Those of a whole statement that mean something.
    pub fn tokens(self, text: &[u8]) -> impl Iterator<Item = Token<'_>> {
        let mut at = 0;
        let next = move || {
            let (kind, length) = self.first_token(&text[at..])?;
            let place = at..at + length;
            at = place.end;
            Some(Token { kind, text: &text[place.clone()], place, dialect: self.dialect })
        };
        std::iter::from_fn(next)
            .filter(|token| !matches!(token.kind, Kind::Space | Kind::Comment | Kind::VersionMark))
    }
}

fn quoted(text: &[u8], has_escapes: bool) -> Option<usize> {
    let (quote, mut at) = (text[0], 1);
    loop {
        at += memchr2(quote, if has_escapes { b'\\' } else { quote }, text.get(at..)?)?;
        if text[at] == quote && text.get(at + 1) != Some(&quote) {
            return Some(at + 1);
        }
        at += 2;
    }
}

fn nested_comment(text: &[u8]) -> Option<usize> {
    let (mut at, mut depth) = (2, 1usize);
    while depth > 0 {
        (at, depth) = match text.get(at..at + 2)? {
            b"/*" => (at + 2, depth + 1),
            b"*/" => (at + 2, depth - 1),
            _ => (at + 1, depth),
        };
    }
    Some(at)
}

#[derive(Clone)]
pub struct Token<'a> {
    pub kind: Kind,
    pub text: &'a [u8],
    pub place: Range<usize>,
    dialect: Dialect,
}

impl Token<'_> {
    /// Whether it is one of these keywords or symbols, which `|` separates.
    pub fn is(&self, words: &str) -> bool {
        words.split('|').any(|word| self.text.eq_ignore_ascii_case(word.as_bytes()))
    }

    /// What it names, with or without quotes.
    pub fn name(&self) -> String {
        let text = String::from_utf8_lossy(self.text);
        match (self.kind, self.text) {
            (Kind::QuotedName | Kind::Text, [b'`' | b'"' | b'\'', .., _]) => {
                text[1..text.len() - 1].replace(&text[..1].repeat(2), &text[..1])
            }
            _ if self.dialect == Dialect::Postgres => text.to_ascii_lowercase(),
            _ => text.into(),
        }
    }
}

/// What follows, if `tokens` start with these words. A `?` after one makes it optional, and `_` is any token.
pub fn after<'a, 'b>(tokens: &'a [Token<'b>], words: &str) -> Option<&'a [Token<'b>]> {
    words.split(' ').try_fold(tokens, |tokens, word| match tokens {
        [first, rest @ ..] if word == "_" || first.is(word.trim_end_matches('?')) => Some(rest),
        _ => word.ends_with('?').then_some(tokens),
    })
}

/// What follows each place where these words stand.
pub fn after_each<'a, 'b>(
    tokens: &'a [Token<'b>],
    words: &'a str,
) -> impl Iterator<Item = &'a [Token<'b>]> {
    (0..tokens.len()).filter_map(move |at| after(&tokens[at..], words))
}

/// Replaces these parts of `text`, which must not overlap.
pub fn edited(text: &[u8], mut edits: Vec<(Range<usize>, String)>) -> Vec<u8> {
    edits.sort_by_key(|(place, _)| place.start);
    let (mut result, mut at) = (Vec::with_capacity(text.len()), 0);
    for (place, new) in edits {
        result.extend(&text[at..place.start]);
        result.extend(new.bytes());
        at = place.end;
    }
    result.extend(&text[at..]);
    result
}
