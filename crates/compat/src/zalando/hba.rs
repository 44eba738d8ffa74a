//! The lines of `patroni.pg_hba` as rules. No client may come to be let in that they keep out.

use std::net::IpAddr;

use holdfast_api::database::access::client_auth::{HostRule, Method};
use holdfast_api::database::access::postgres::MEMBERS;

use super::REPLICATOR;
use crate::fields::Fields;
use crate::finding::Weight;

const FIELD: &str = "pg_hba";
/// The group that the older operator puts the members of teams in.
const OLDER_MEMBERS: &str = "zalandos";

/// A line, before those around it are known.
enum Line {
    /// With the type of connection that it is about.
    Rule(String, HostRule),
    Local,
    /// It lets the members of teams in, and says whether it does so everywhere.
    Pam(bool),
    Blank,
}

pub fn rules(patroni: &mut Fields, has_teams: bool) -> Vec<HostRule> {
    let texts = patroni.words(FIELD);
    if texts.is_empty() {
        return usual();
    }
    let (mut lines, mut admits_members) = (Vec::new(), false);
    for (number, text) in texts.iter().enumerate() {
        let field = format!("{FIELD}[{number}]");
        match parse(text).and_then(|line| check(&line).map(|()| line)) {
            Ok(Line::Rule(connection, rule)) => lines.push((field, connection, rule)),
            Ok(Line::Local) => patroni.note(
                Weight::Changed,
                &field,
                "has no effect: only Holdfast's agent uses the socket",
            ),
            Ok(Line::Pam(false)) if has_teams => {
                patroni.refuse(&field, format!("Holdfast cannot keep members to this alone: write hostssl all +{OLDER_MEMBERS} all pam, or remove it"));
            }
            Ok(Line::Pam(_)) => {
                admits_members = true;
                patroni.note(
                    Weight::Changed,
                    &field,
                    "a team's members sign in wherever a line lets all users in",
                );
            }
            Ok(Line::Blank) => {}
            Err(why) => patroni.refuse(&field, why),
        }
    }
    let no_members =
        HostRule { method: Method::Reject, member_of: vec![MEMBERS.into()], ..HostRule::default() };
    let (mut rules, mut needs_tls) =
        (Vec::from_iter((has_teams && !admits_members).then_some(no_members)), false);
    for (place, (field, connection, rule)) in lines.iter().enumerate() {
        let rejects = rule.method == Method::Reject;
        // A rule of Holdfast's that rejects does so with and without TLS.
        let plaintext_follows = || {
            let mut later = lines[place + 1..]
                .iter()
                .filter(|(.., later)| later.replication == rule.replication);
            (rule.replication || !needs_tls)
                && later.any(|(_, connection, later)| {
                    connection != "hostssl" && later.method != Method::Reject
                })
        };
        let is_for_all = *rule == HostRule { method: Method::Reject, ..HostRule::default() };
        match &**connection {
            "hostnossl" if is_for_all => needs_tls = true,
            "hostnossl" | "hostssl" if rejects && plaintext_follows() => {
                patroni.refuse(field, "Holdfast rejects with and without TLS alike: write host, or make the later lines hostssl");
            }
            "hostnossl" if rejects => {}
            "hostnossl" => patroni
                .refuse(field, "Holdfast would also let these clients in over TLS: write host"),
            _ => {
                let plaintext =
                    connection == "host" && !rejects && (rule.replication || !needs_tls);
                rules.push(HostRule { plaintext, ..rule.clone() });
            }
        }
    }
    // Holdfast would otherwise go on to let in any user over TLS.
    rules.push(HostRule { method: Method::Reject, ..HostRule::default() });
    rules
}

/// What Spilo allows by default.
fn usual() -> Vec<HostRule> {
    let rule = HostRule { method: Method::Md5, ..HostRule::default() };
    let sidecars =
        |address: &str| HostRule { address: Some(address.into()), plaintext: true, ..rule.clone() };
    let replicas = HostRule { users: vec![REPLICATOR.into()], replication: true, ..rule.clone() };
    vec![sidecars("127.0.0.1/32"), sidecars("::1/128"), replicas, rule.clone()]
}

fn check(line: &Line) -> Result<(), String> {
    let Line::Rule(_, rule) = line else { return Ok(()) };
    rule.check().map_err(|why| why.trim_start_matches("spec.pgHba: ").into())
}

/// A word or a name. In quotes it is no keyword.
struct Word {
    text: String,
    is_quoted: bool,
}

impl Word {
    fn is(&self, keyword: &str) -> bool {
        !self.is_quoted && self.text == keyword
    }
}

/// The columns of a line, each with the words that commas join.
fn columns(text: &str) -> Option<Vec<Vec<Word>>> {
    let (mut columns, mut letters, mut is_joined) =
        (Vec::<Vec<Word>>::new(), text.chars().peekable(), false);
    loop {
        while letters.next_if(|letter| letter.is_whitespace()).is_some() {}
        if letters.peek().is_none_or(|letter| *letter == '#') {
            return Some(columns);
        }
        let (mut word, mut in_quotes) =
            (Word { text: String::new(), is_quoted: letters.peek() == Some(&'"') }, false);
        while let Some(letter) =
            letters.next_if(|one| in_quotes || !(one.is_whitespace() || ",#".contains(*one)))
        {
            match letter {
                '"' if in_quotes && letters.next_if_eq(&'"').is_some() => word.text.push('"'),
                '"' => in_quotes = !in_quotes,
                _ => word.text.push(letter),
            }
        }
        match columns.last_mut().filter(|_| is_joined) {
            _ if in_quotes || word.text.is_empty() => return None,
            Some(column) => column.push(word),
            None => columns.push(vec![word]),
        }
        is_joined = letters.next_if_eq(&',').is_some();
    }
}

fn parse(text: &str) -> Result<Line, String> {
    const MALFORMED: &str = "cannot be read: write such as hostssl all all 10.0.0.0/8 md5";
    let columns = columns(text).ok_or(MALFORMED)?;
    let single = |place: usize| match columns.get(place).map(Vec::as_slice) {
        Some([word]) => Ok(word.text.as_str()),
        _ => Err(MALFORMED),
    };
    if columns.is_empty() {
        return Ok(Line::Blank);
    }
    let connection = match single(0)? {
        "local" => return Ok(Line::Local),
        connection @ ("host" | "hostssl" | "hostnossl") => connection,
        _ => {
            return Err(
                "Holdfast takes only host, hostssl and hostnossl: change or remove it".into()
            );
        }
    };
    let (address, next) = match (single(3)?, single(4)?.parse::<IpAddr>()) {
        ("all", _) => (None, 4),
        (address, Ok(mask)) => {
            (Some(format!("{address}/{}", prefix_length(mask).ok_or(MALFORMED)?)), 5)
        }
        (address, Err(_)) => (Some(address.to_owned()), 4),
    };
    let method = match single(next)? {
        "md5" => Method::Md5,
        "scram-sha-256" => Method::Scram,
        "reject" => Method::Reject,
        "pam" => {
            let is_anywhere = address.is_none_or(|network| network.ends_with("/0"));
            let group = format!("+{OLDER_MEMBERS}");
            return Ok(Line::Pam(
                is_anywhere
                    && single(1) == Ok("all")
                    && single(2).is_ok_and(|users| users == "all" || users == group),
            ));
        }
        other => {
            return Err(format!(
                "Holdfast has no method {other}: use scram-sha-256, md5 or reject"
            ));
        }
    };
    if columns.len() > next + 1 {
        return Err(
            "Holdfast takes no options, such as clientcert: remove them, or the line".into()
        );
    }
    let mut rule = HostRule { method, address, ..HostRule::default() };
    add_names(&mut rule, &columns[1], &columns[2])?;
    Ok(Line::Rule(connection.into(), rule))
}

fn prefix_length(mask: IpAddr) -> Option<u32> {
    let bits = match mask {
        IpAddr::V4(mask) => u128::from(mask.to_bits()) << 96,
        IpAddr::V6(mask) => mask.to_bits(),
    };
    Some(bits.leading_ones()).filter(|length| *length == bits.count_ones())
}

fn add_names(rule: &mut HostRule, databases: &[Word], users: &[Word]) -> Result<(), String> {
    let is_indirect = |word: &&Word| !word.is_quoted && word.text.starts_with('@');
    let keyword = databases
        .iter()
        .find(|word| ["sameuser", "samerole", "samegroup"].iter().any(|one| word.is(one)));
    if let Some(word) = keyword.or(databases.iter().chain(users).find(is_indirect)) {
        return Err(format!("Holdfast does not take {}: list the names", word.text));
    }
    rule.replication = databases.iter().any(|word| word.is("replication"));
    if rule.replication && databases.len() > 1 {
        return Err("replication needs a line of its own: split this one".into());
    }
    if !rule.replication && !databases.iter().any(|word| word.is("all")) {
        rule.databases = databases.iter().map(|word| word.text.clone()).collect();
    }
    for word in users.iter().filter(|_| !users.iter().any(|word| word.is("all"))) {
        match word.text.strip_prefix('+').filter(|_| !word.is_quoted) {
            Some(OLDER_MEMBERS) => rule.member_of.extend([OLDER_MEMBERS.into(), MEMBERS.into()]),
            Some(group) => rule.member_of.push(group.into()),
            None => rule.users.push(word.text.clone()),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_lines_that_pass_name_a_network_or_none() {
        let samples = [
            r#"hostssl "a ""b",c +g,u 10.0.0.0 255.0.0.0 md5 # x"#,
            "host replication all ::/0 reject",
        ];
        holdfast_fuzz::text(&samples, |text| {
            let line = parse(text).ok().filter(|line| check(line).is_ok())?;
            let Line::Rule(_, rule) = line else { return None };
            assert!(
                rule.address.as_deref().is_none_or(holdfast_api::database::service::is_network)
            );
            assert!(!rule.replication || rule.databases.is_empty());
            Some(())
        });
    }
}
