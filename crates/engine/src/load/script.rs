//! Cutting a dump into its statements, as the engine's own client would.

use std::io::{BufRead, Read};

use anyhow::{Context, Result, bail, ensure};
use holdfast_api::quantity;
use memchr::{memchr, memchr_iter, memmem};
use tokio::sync::mpsc;

use super::Dump;
use super::tokens::{Dialect, Kind, Syntax, Token, after, after_each};

const CHUNK_BYTES: usize = 256 << 10;
/// The comments that a tool begins and ends its dump with.
const FRAMES: [(Dialect, &str, &str); 4] = [
    (Dialect::MySql, "-- MySQL dump ", "-- Dump completed"),
    (Dialect::MySql, "-- MariaDB dump ", "-- Dump completed"),
    (Dialect::Postgres, "-- PostgreSQL database dump", "-- PostgreSQL database dump complete"),
    (
        Dialect::Postgres,
        "-- PostgreSQL database cluster dump",
        "-- PostgreSQL database cluster dump complete",
    ),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// It comes without its delimiter.
    Statement,
    /// A line for psql itself.
    Command,
    /// Whole lines of what a `COPY` reads. The last of them is its end mark.
    Rows { are_last: bool },
}

pub struct Piece {
    pub role: Role,
    pub line: usize,
    pub text: Vec<u8>,
    syntax: Syntax,
}

impl Piece {
    /// Only the first few of a statement that holds rows.
    pub fn tokens(&self) -> Vec<Token<'_>> {
        let mut tokens = self.syntax.tokens(&self.text).peekable();
        let has_rows = tokens.peek().is_some_and(|first| first.is("INSERT|REPLACE"));
        tokens.take(if has_rows { 8 } else { usize::MAX }).collect()
    }
}

/// Reads ahead on a thread of its own, while the server works. `limit` is the longest statement or line.
pub fn read(dump: Dump, dialect: Dialect, limit: usize) -> mpsc::Receiver<Result<Piece>> {
    let (pieces, receiver) = mpsc::channel(1);
    std::thread::spawn(move || {
        let mut script = Script::new(dump, dialect, limit);
        while let Some(next) = script.next().transpose() {
            let has_failed = next.is_err();
            let next = next.with_context(|| format!("line {}", script.line));
            if pieces.blocking_send(next).is_err() || has_failed {
                break;
            }
        }
    });
    receiver
}

fn check_start(text: &[u8]) -> Result<()> {
    let head = &text[..text.len().min(4096)];
    ensure!(
        !head.contains(&0),
        "this is not SQL: unpack a zip or tar archive first, and check that the dump is of this kind of database"
    );
    let first_line = head.split(|byte| *byte == b'\n').next().unwrap_or_default();
    ensure!(
        !first_line.contains(&b'\r'),
        "its lines end in a carriage return alone: convert them to LF"
    );
    Ok(())
}

struct Script {
    dump: Dump,
    limit: usize,
    /// Whole lines, which have been dealt with up to `start`.
    buffer: Vec<u8>,
    start: usize,
    line: usize,
    /// As its first line ends, which an editor or a shell on Windows may have changed.
    has_crlf: Option<bool>,
    syntax: Syntax,
    delimiter: Vec<u8>,
    is_in_copy: bool,
    has_statements: bool,
    /// The comment that must come before the end.
    last_words: Option<&'static str>,
}

impl Script {
    fn new(dump: Dump, dialect: Dialect, limit: usize) -> Self {
        Script {
            dump,
            limit,
            buffer: Vec::new(),
            start: 0,
            line: 1,
            has_crlf: None,
            syntax: Syntax { dialect, has_escapes: dialect == Dialect::MySql },
            delimiter: b";".into(),
            is_in_copy: false,
            has_statements: false,
            last_words: None,
        }
    }

    fn rest(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    /// Doubles what it holds, so that a long text is not scanned often. Returns whether there was more.
    fn fill(&mut self) -> Result<bool> {
        self.buffer.drain(..std::mem::take(&mut self.start));
        let (held, limit) = (self.buffer.len(), self.limit);
        let too_long = || {
            let limit = quantity::display(limit as u64);
            format!("a statement or a line is longer than {limit}, which is the limit")
        };
        ensure!(held <= limit, too_long());
        let is_start = self.has_crlf.is_none();
        let wanted = (2 * held).max(CHUNK_BYTES).min(limit + 1);
        while self.buffer.len() < wanted {
            let mut line = self.dump.by_ref().take(limit as u64 + 1);
            let length = line.read_until(b'\n', &mut self.buffer).context("cannot read on")?;
            ensure!(length <= limit, too_long());
            if length == 0 {
                break;
            }
            let is_crlf = length > 1 && self.buffer.ends_with(b"\r\n");
            if *self.has_crlf.get_or_insert(is_crlf) && is_crlf {
                self.buffer.remove(self.buffer.len() - 2);
            }
        }
        if is_start {
            check_start(&self.buffer)?;
        }
        Ok(self.buffer.len() > held)
    }

    fn skip(&mut self, length: usize) {
        self.line += memchr_iter(b'\n', &self.rest()[..length]).count();
        self.start += length;
    }

    fn take(&mut self, role: Role, length: usize) -> Piece {
        let piece = Piece {
            role,
            line: self.line,
            text: self.rest()[..length].into(),
            syntax: self.syntax,
        };
        self.skip(length);
        piece
    }

    fn line_length(&self) -> usize {
        memchr(b'\n', self.rest()).unwrap_or(self.rest().len())
    }

    /// The token at `at` in the rest. `None` at the dump's end.
    fn token(&mut self, at: usize) -> Result<Option<(Kind, usize)>> {
        loop {
            let token = self.syntax.first_token(&self.rest()[at..]);
            if token.is_some() {
                return Ok(token);
            }
            if !self.fill()? {
                ensure!(at == self.rest().len(), "the dump ends inside a quote or a comment");
                return Ok(None);
            }
        }
    }

    fn next(&mut self) -> Result<Option<Piece>> {
        if self.is_in_copy {
            return self.rows().map(Some);
        }
        while let Some((kind, length)) = self.token(0)? {
            let token = &self.rest()[..length];
            match (self.syntax.dialect, kind) {
                (_, Kind::Space) => self.skip(length),
                (_, Kind::Comment) => self.pass_comment(length)?,
                _ if self.rest().starts_with(&self.delimiter) => self.skip(self.delimiter.len()),
                (Dialect::Postgres, _) if token == b"\\" => {
                    return Ok(Some(self.take(Role::Command, self.line_length())));
                }
                (Dialect::MySql, _) if token.eq_ignore_ascii_case(b"DELIMITER") => {
                    self.delimiter = self.rest()[length..self.line_length()].trim_ascii().into();
                    ensure!(!self.delimiter.is_empty(), "DELIMITER names no delimiter");
                    self.skip(self.line_length());
                }
                _ => return self.statement().map(Some),
            }
        }
        self.check_end().map(|()| None)
    }

    fn check_end(&self) -> Result<()> {
        match self.last_words {
            Some(words) => bail!("the dump is cut short, since it lacks its last line, `{words}`"),
            None if self.has_statements => Ok(()),
            None => {
                bail!("the dump holds no statement: check that the tool which wrote it succeeded")
            }
        }
    }

    fn pass_comment(&mut self, length: usize) -> Result<()> {
        let comment = &self.buffer[self.start..][..length];
        let is = |words: &str| comment.starts_with(words.as_bytes());
        match self.last_words {
            Some(words) => self.last_words = Some(words).filter(|words| !is(words)),
            None => {
                let frame = FRAMES.iter().find(|(_, first, last)| is(first) && !is(last));
                ensure!(
                    frame.is_none_or(|(dialect, ..)| *dialect == self.syntax.dialect),
                    "this is a dump of another kind of database"
                );
                self.last_words = frame.map(|(.., last)| *last);
            }
        }
        self.skip(length);
        Ok(())
    }

    fn statement(&mut self) -> Result<Piece> {
        // PostgreSQL's rules and SQL bodies hold whole statements.
        let (mut at, mut parentheses, mut blocks, mut follows_begin) = (0, 0usize, 0usize, false);
        let length = loop {
            // What is left of a statement may still be a valid one.
            let (kind, length) = self
                .token(at)?
                .context("the dump ends inside a statement, or its last one lacks a semicolon")?;
            let rest = self.rest();
            if matches!(kind, Kind::Word | Kind::Symbol) && parentheses + blocks == 0 {
                let ends = |at: &usize| {
                    rest[*at] == self.delimiter[0] && rest[*at..].starts_with(&self.delimiter)
                };
                if let Some(end) = (at..at + length).find(ends) {
                    break end;
                }
            }
            let is_code = !matches!(kind, Kind::Space | Kind::Comment);
            if self.syntax.dialect == Dialect::Postgres && is_code {
                let is = |word: &[u8]| rest[at..at + length].eq_ignore_ascii_case(word);
                ensure!(!is(b"\\"), "a command for psql stands inside a statement");
                let opens = follows_begin && is(b"ATOMIC") || blocks > 0 && is(b"CASE");
                blocks = (blocks + usize::from(opens)).saturating_sub(is(b"END").into());
                parentheses = (parentheses + usize::from(is(b"("))).saturating_sub(is(b")").into());
                follows_begin = is(b"BEGIN");
            }
            at += length;
        };
        let piece = self.take(Role::Statement, length);
        self.has_statements = true;
        self.skip(self.delimiter.len());
        self.follow(&piece);
        Ok(piece)
    }

    /// Notes what a statement means for the text after it.
    fn follow(&mut self, piece: &Piece) {
        if !piece.syntax.tokens(&piece.text).next().is_some_and(|first| first.is("SET|COPY")) {
            return;
        }
        let tokens = piece.tokens();
        if tokens[0].is("COPY") && after_each(&tokens, "FROM STDIN").next().is_some() {
            self.is_in_copy = self.syntax.dialect == Dialect::Postgres;
            self.skip((self.line_length() + 1).min(self.rest().len()));
        } else if let Some([value]) = after(&tokens, "SET standard_conforming_strings =|TO") {
            self.syntax.has_escapes = value.name() == "off";
        } else if let Some([value, ..]) = after_each(&tokens, "sql_mode =").last() {
            self.syntax.has_escapes = memmem::find(value.text, b"NO_BACKSLASH_ESCAPES").is_none();
        }
    }

    fn rows(&mut self) -> Result<Piece> {
        ensure!(!self.rest().is_empty() || self.fill()?, "the dump ends inside the rows of a COPY");
        let rest = self.rest();
        let is_mark = |at: &usize| {
            (*at == 0 || rest[at - 1] == b'\n') && matches!(rest.get(at + 2), None | Some(b'\n'))
        };
        let mark = memmem::find_iter(rest, b"\\.").find(is_mark);
        ensure!(mark.is_some() || rest.ends_with(b"\n"), "the dump ends inside the rows of a COPY");
        let length = mark.map_or(rest.len(), |at| at + 2);
        self.is_in_copy = mark.is_none();
        Ok(self.take(Role::Rows { are_last: mark.is_some() }, length))
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn pieces(dialect: Dialect, dump: impl AsRef<[u8]>) -> Result<Vec<Piece>> {
        let dump = Box::new(std::io::Cursor::new(dump.as_ref().to_vec()));
        let mut script = Script::new(dump, dialect, 1 << 20);
        std::iter::from_fn(|| script.next().transpose()).collect()
    }

    fn lines(dialect: Dialect, dump: &str) -> Vec<String> {
        let show = |one: &Piece| format!("{}:{}", one.line, String::from_utf8_lossy(&one.text));
        pieces(dialect, dump).unwrap().iter().map(show).collect()
    }

    const MYSQL: &str = "/*!999999\\- it's a sandbox */\n-- MySQL dump 10.13\n/*!40101 SET a = 1 */;\n\
        INSERT INTO `a;``` VALUES ('x\\';''', \"y;\", 1--1); # it's done\nDELIMITER $$\n\
        CREATE PROCEDURE p() BEGIN\nDO 1; END$$\nDELIMITER ;\n\
        SET sql_mode = 'NO_BACKSLASH_ESCAPES';DO '\\';;\n-- Dump completed on Monday\n";
    const POSTGRES: &str = "--\n-- PostgreSQL database dump\n\\connect a\n\
        SELECT '\\', E'\\';', $x$ $$; $x$, \"a;\", $1 /* /* ; */ ; */;\n\
        CREATE RULE r AS ON INSERT TO t DO (NOTIFY a; NOTIFY b);\n\
        CREATE FUNCTION f() BEGIN ATOMIC SELECT CASE WHEN true THEN 1 END; END;\n\
        COPY t FROM stdin;\nit's;\n\\\\.\n\\.\nSET standard_conforming_strings = off;SELECT '\\';';\n\
        -- PostgreSQL database dump complete\n";

    #[test]
    fn mysqls_statements_end_at_a_delimiter_outside_quotes_and_comments() {
        let expected = [
            "3:/*!40101 SET a = 1 */",
            "4:INSERT INTO `a;``` VALUES ('x\\';''', \"y;\", 1--1)",
            "6:CREATE PROCEDURE p() BEGIN\nDO 1; END",
            "9:SET sql_mode = 'NO_BACKSLASH_ESCAPES'",
            "9:DO '\\'",
        ];
        assert_eq!(lines(Dialect::MySql, MYSQL), expected);
        assert_eq!(lines(Dialect::MySql, &MYSQL.replace('\n', "\r\n")), expected);
    }

    #[test]
    fn postgres_has_bodies_rows_and_commands() {
        let expected = [
            "3:\\connect a",
            "4:SELECT '\\', E'\\';', $x$ $$; $x$, \"a;\", $1 /* /* ; */ ; */",
            "5:CREATE RULE r AS ON INSERT TO t DO (NOTIFY a; NOTIFY b)",
            "6:CREATE FUNCTION f() BEGIN ATOMIC SELECT CASE WHEN true THEN 1 END; END",
            "7:COPY t FROM stdin",
            "8:it's;\n\\\\.\n\\.",
            "11:SET standard_conforming_strings = off",
            "11:SELECT '\\';'",
        ];
        assert_eq!(lines(Dialect::Postgres, POSTGRES), expected);
        assert_eq!(lines(Dialect::Postgres, &POSTGRES.replace('\n', "\r\n")), expected);
    }

    #[test]
    fn a_carriage_return_in_a_value_stays() {
        let found = lines(Dialect::Postgres, "\nSELECT 'a\r\nb';");
        assert_eq!(found, ["2:SELECT 'a\r\nb'"]);
    }

    #[test]
    fn a_tools_dump_that_is_cut_anywhere_fails_and_yields_no_part_of_a_statement() {
        for (dialect, dump, [head, tail]) in
            [(Dialect::MySql, MYSQL, [50, 11]), (Dialect::Postgres, POSTGRES, [31, 1])]
        {
            let whole =
                Vec::from_iter(pieces(dialect, dump).unwrap().into_iter().map(|one| one.text));
            for end in head..dump.len() - tail {
                let cut = Box::new(std::io::Cursor::new(&dump.as_bytes()[..end]));
                let mut script = Script::new(cut, dialect, 1 << 20);
                while let Ok(piece) = script.next() {
                    let piece = piece.unwrap_or_else(|| panic!("{} passed", &dump[..end]));
                    assert!(piece.role != Role::Statement || whole.contains(&piece.text));
                }
            }
        }
    }

    #[test]
    fn a_text_may_span_many_reads_but_not_pass_the_limit() {
        let dump = |lines| format!("SELECT '{}'; SELECT 2;", "abcdefg\n".repeat(lines));
        assert_eq!(lines(Dialect::Postgres, &dump(100_000))[1], "100001:SELECT 2");
        for long in [dump(200_000), "x".repeat(2 << 20)] {
            let error = pieces(Dialect::Postgres, long).err().unwrap().to_string();
            assert!(error.contains("longer than 1.0 MiB"), "{error}");
        }
    }

    #[test]
    fn a_file_that_would_load_nothing_is_refused_by_its_cause() {
        let old_mac = POSTGRES.replace('\n', "\r");
        for (dump, cause) in [
            ("", "no statement"),
            ("\n-- Postg", "no statement"),
            (&old_mac, "carriage return"),
            ("PK\x03\x04\0;", "not SQL"),
        ] {
            let error = pieces(Dialect::Postgres, dump).err().unwrap().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn the_other_engines_dump_is_refused_before_its_first_statement() {
        for (dialect, dump) in [(Dialect::Postgres, MYSQL), (Dialect::MySql, POSTGRES)] {
            let mut script = Script::new(Box::new(dump.as_bytes()), dialect, 1 << 20);
            assert!(script.next().err().unwrap().to_string().contains("another kind"));
        }
    }

    #[test]
    fn fuzzed_dumps_give_pieces_in_order() {
        for (dialect, dump) in [(Dialect::MySql, MYSQL), (Dialect::Postgres, POSTGRES)] {
            holdfast_fuzz::bytes(&[dump], move |dump| {
                let pieces = pieces(dialect, dump).ok()?;
                assert!(pieces.is_sorted_by_key(|piece| piece.line));
                pieces.iter().flat_map(Piece::tokens).for_each(|token| drop(token.name()));
                Some(())
            });
        }
    }
}
