//! Which of a server's parameters a spec may set.

use std::collections::BTreeMap;

use super::Kind;
use crate::scalar::Scalar;

pub(crate) const SET_BY_HOLDFAST: &str =
    "is set by Holdfast, which could not run the server otherwise: remove it";
/// Each instance reports them in the record's ConfigMap, which a failover must be able to write.
const MOST_BYTES: usize = 32 << 10;

impl Kind {
    /// Parameters that Holdfast sets itself, and why a spec may not.
    pub fn reserved_parameters(self) -> &'static [Reserved] {
        match self {
            Kind::Postgres => crate::database::postgres::RESERVED,
            Kind::MySQL => crate::database::mysql::RESERVED,
            Kind::Etcd => crate::database::etcd::RESERVED,
        }
    }

    /// What a parameter's name may hold after its first letter, beside letters and digits.
    pub fn parameter_punctuation(self) -> &'static str {
        match self {
            Kind::Postgres => "_.",
            Kind::MySQL => "_.-",
            Kind::Etcd => "-",
        }
    }

    /// The words that the server drops from the front of a parameter's name.
    pub fn parameter_prefixes(self) -> &'static [&'static str] {
        if self == Kind::MySQL { &crate::database::mysql::PREFIXES } else { &[] }
    }

    /// Says which parameter cannot be used, if any.
    pub fn check_parameters(self, parameters: &BTreeMap<String, Scalar>) -> Result<(), String> {
        self.check_against(self.reserved_parameters(), "spec", parameters)
    }

    /// The same for the `parameters` under `field`.
    pub(crate) fn check_against(
        self,
        reserved: &[Reserved],
        field: &str,
        parameters: &BTreeMap<String, Scalar>,
    ) -> Result<(), String> {
        if serde_json::json!(parameters).to_string().len() > MOST_BYTES {
            return Err(format!(
                "{field}.parameters take more than {} KiB: remove some",
                MOST_BYTES >> 10
            ));
        }
        for (name, value) in parameters {
            let allowed = |letter: char| {
                letter.is_ascii_alphanumeric() || self.parameter_punctuation().contains(letter)
            };
            if !name.starts_with(|first: char| first.is_ascii_alphabetic())
                || !name.chars().all(allowed)
            {
                return Err(format!(
                    "{field}.parameters: `{name}` is not a parameter's name: correct or remove it"
                ));
            }
            if value.to_string().contains('\0') {
                return Err(format!("{field}.parameters.{name} holds a NUL character: remove it"));
            }
            if let Some(reserved) = reserved.iter().find(|one| one.covers(self, name)) {
                return Err(format!("{field}.parameters.{name} {}", reserved.why));
            }
        }
        Ok(())
    }
}

pub struct Reserved {
    /// One that ends in `*` stands for all that start so. Dashes and underscores count alike.
    pub names: &'static [&'static str],
    /// Follows the parameter's name in the refusal.
    pub why: &'static str,
}

impl Reserved {
    fn covers(&self, kind: Kind, name: &str) -> bool {
        let name = name.to_ascii_lowercase().replace('-', "_");
        let unprefixed = |name: &&str| {
            name.split_once('_')
                .filter(|(first, _)| kind.parameter_prefixes().contains(first))
                .map(|(first, _)| first.len() + 1)
        };
        let mut bare = &*name;
        while let Some(length) = unprefixed(&bare) {
            bare = &bare[length..];
        }
        self.names.iter().map(|reserved| reserved.replace('-', "_")).any(|reserved| match reserved
            .strip_suffix('*')
        {
            Some(stem) => bare.starts_with(stem),
            None => bare == reserved,
        })
    }

    /// The same as a regular expression, for the API server.
    pub fn pattern(&self, kind: Kind) -> String {
        let prefixes = match kind.parameter_prefixes() {
            [] => String::new(),
            words => format!("(({})_)*", words.join("|")),
        };
        let names = self.names.join("|").replace('-', "_").replace('*', ".*");
        format!("(?i)^{prefixes}({names})$").replace('_', "[-_]")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(name: &str, value: &str) -> Result<(), String> {
        Kind::Postgres.check_parameters(&[(name.into(), Scalar::Text(value.into()))].into())
    }

    #[test]
    fn a_reserved_parameter_is_refused_by_name_in_any_case() {
        assert!(
            check("Synchronous_Commit", "off")
                .unwrap_err()
                .starts_with("spec.parameters.Synchronous_Commit ")
        );
        assert_eq!(check("pg_stat_statements.max", "it's\nfine"), Ok(()));
    }

    #[test]
    fn a_reserved_option_of_mysql_is_refused_however_it_is_spelled() {
        let check =
            |name: &str| Kind::MySQL.check_parameters(&[(name.into(), Scalar::Flag(true))].into());
        for name in [
            "sync-binlog",
            "loose_skip-log-bin",
            "Rpl_Semi_Sync_Source_Timeout",
            "skip_grant_tables",
        ] {
            assert!(check(name).unwrap_err().contains(name));
        }
        assert_eq!(
            ["log_bin_trust_function_creators", "port_open_timeout", "skip"].map(check),
            [Ok(()), Ok(()), Ok(())]
        );
    }

    #[test]
    fn a_name_cannot_carry_another_setting() {
        for name in ["work_mem = 1\nfsync", "", "a b", "#a", "include"] {
            assert!(check(name, "off").is_err(), "{name}");
        }
    }

    #[test]
    fn more_than_fits_a_report_is_refused() {
        assert_eq!(check("search_path", &"a".repeat(32_000)), Ok(()));
        assert!(check("search_path", &"a".repeat(33_000)).unwrap_err().contains("32 KiB"));
    }
}
