//! The file `pg_hba.conf`.

use holdfast_api::database::access::client_auth::{ClientAuth, HostRule, Method};
use holdfast_api::database::access::postgres::POOLER;
use holdfast_api::names::port;
use holdfast_net::INTERNAL_NAME;

use super::SUPERUSER;
use super::accounts::MEMBERS;
use super::sql::HOME;

/// Starts the name that the server binds to its agent with.
pub const BIND_PREFIX: &str = "uid=";

/// A standby has only its source's roles, so its instances sign in to each other as the superuser.
pub fn standby_line() -> String {
    format!("hostssl replication {SUPERUSER} all cert map={INTERNAL_NAME}\n")
}

/// The file `pg_ident.conf`.
pub fn identities() -> String {
    format!("{INTERNAL_NAME} {INTERNAL_NAME} {SUPERUSER}\n")
}

/// With no `client_auth`, only the agents get in.
pub fn file(client_auth: Option<&ClientAuth>) -> String {
    let mut lines = vec![
        "local all all trust".to_owned(),
        format!("hostssl replication {INTERNAL_NAME} all cert"),
        format!("hostssl all {INTERNAL_NAME} all cert"),
    ];
    if let Some(ClientAuth { rules, tokens }) = client_auth {
        lines.push(format!("hostssl {HOME} {POOLER} all scram-sha-256"));
        lines.push(format!("host all {POOLER} all reject"));
        // A member can give itself a password, which a rule without TLS would take.
        lines.extend(tokens.as_ref().map(|_| format!("hostnossl all +{MEMBERS} all reject")));
        let last = HostRule::default();
        for rule in rules.iter().chain([&last]) {
            // A rule for everyone would ask the members for a password, and they have none.
            let is_for_all = rule.users.is_empty() && rule.member_of.is_empty();
            if tokens.is_some() && is_for_all && rule.method != Method::Reject {
                let bind = format!(
                    "ldap ldapserver=127.0.0.1 ldapport={} ldapprefix=\"{BIND_PREFIX}\"",
                    port::TOKENS
                );
                lines.push(line("hostssl", rule, &format!("+{MEMBERS}"), &bind));
            }
            let (kind, method) = match rule.method {
                Method::Reject => ("host", "reject"),
                Method::Scram => (connection(rule), "scram-sha-256"),
                Method::Md5 => (connection(rule), "md5"),
            };
            let groups = rule.member_of.iter().map(|group| format!("+{}", quoted(group)));
            lines.push(line(
                kind,
                rule,
                &list(rule.users.iter().map(quoted).chain(groups)),
                method,
            ));
        }
    }
    lines.join("\n") + "\n"
}

fn connection(rule: &HostRule) -> &'static str {
    if rule.plaintext { "host" } else { "hostssl" }
}

fn line(kind: &str, rule: &HostRule, users: &str, method: &str) -> String {
    let databases = if rule.replication {
        "replication".into()
    } else {
        list(rule.databases.iter().map(quoted))
    };
    format!("{kind} {databases} {users} {} {method}", rule.address.as_deref().unwrap_or("all"))
}

fn list(names: impl Iterator<Item = String>) -> String {
    names.reduce(|list, name| list + "," + &name).unwrap_or("all".into())
}

/// In quotes, a name is no keyword, group or file.
fn quoted(name: impl AsRef<str>) -> String {
    format!("\"{}\"", name.as_ref().replace('"', "\"\""))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn rules_come_after_holdfasts_own_and_a_token_never_travels_in_the_clear() {
        let client_auth = json!({
            "rules": [
                {"method": "Reject", "users": ["all", "a\" b#"], "memberOf": ["g"], "databases": ["@file"]},
                {"plaintext": true, "address": "10.0.0.0/8"},
            ],
            "tokens": {"source": {"info": {"url": "u"}}, "userField": "uid", "required": {}},
        });
        let text = file(Some(&serde_json::from_value(client_auth).unwrap()));
        let bind = r#"ldap ldapserver=127.0.0.1 ldapport=8472 ldapprefix="uid=""#;
        assert_eq!(
            Vec::from_iter(text.lines().skip(4)),
            [
                "host all holdfast_pooler all reject",
                "hostnossl all +holdfast_members all reject",
                r#"host "@file" "all","a"" b#",+"g" all reject"#,
                &format!("hostssl all +holdfast_members 10.0.0.0/8 {bind}"),
                "host all all 10.0.0.0/8 scram-sha-256",
                &format!("hostssl all +holdfast_members all {bind}"),
                "hostssl all all all scram-sha-256",
            ]
        );
        assert!(!file(None).contains("scram"));
    }
}
