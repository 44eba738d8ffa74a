//! Values that people write with or without quotes.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::quantity::{self, NotASize};

/// A string, a number or a boolean.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a string, a number or a boolean")]
pub enum Scalar {
    Text(String),
    Number(serde_json::Number),
    Flag(bool),
}

impl fmt::Display for Scalar {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Scalar::Text(text) => text.fmt(out),
            Scalar::Number(number) => number.fmt(out),
            Scalar::Flag(flag) => flag.fmt(out),
        }
    }
}

/// The default of a switch that is on.
pub(crate) fn yes() -> bool {
    true
}

macro_rules! schema {
    ($type:ident, $schema:tt) => {
        impl JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    };
}

schema!(Scalar, {"x-kubernetes-preserve-unknown-fields": true});

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version(pub Scalar);

schema!(Version, {
    "x-kubernetes-int-or-string": true,
    "maxLength": 64,
    "x-kubernetes-validations": [{
        "rule": "string(self).matches('^[0-9]{1,4}([.-][A-Za-z0-9_.-]+)?$')",
        "message": "must be a tag of the official image that starts with the major version, such as \"17\" or \"17.6\"",
    }],
});

/// A position in a log, as the database's own tools print it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogPosition(pub Scalar);

schema!(LogPosition, {"x-kubernetes-int-or-string": true, "minLength": 1, "maxLength": 256});

/// The size of a volume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Size(pub Scalar);

schema!(Size, {
    "x-kubernetes-int-or-string": true,
    "maxLength": 32,
    "x-kubernetes-validations": [{
        "rule": "isQuantity(string(self)) && !quantity(string(self)).isLessThan(quantity('256Mi'))",
        "message": "must be a size of at least 256Mi with its unit, such as 10Gi or 10G",
    }],
});

impl Size {
    pub fn bytes(&self) -> Result<u64, NotASize> {
        quantity::bytes(&self.0.to_string())
    }
}

/// A length of time, such as `2s` or `1m30s`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Period(pub String);

schema!(Period, {
    "type": "string",
    "maxLength": 32,
    "x-kubernetes-validations": [{
        "rule": "self.matches('^([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}([.][0-9]{1,3})?s|([0-9]{1,5}s)?[0-9]{1,5}ms)?$') \
                 && self != '' && duration(self) >= duration('500ms')",
        "message": "must be a time of at least 500ms with its unit and at most five digits before each, such as 2s, 10m or 1h30m",
    }],
});

impl Period {
    pub fn duration(&self) -> Result<Duration, String> {
        let parsed =
            self.0.parse::<jiff::SignedDuration>().ok().and_then(|time| time.try_into().ok());
        parsed.ok_or_else(|| {
            format!("`{}` is not a time: write a number and a unit, such as 2s", self.0)
        })
    }
}

/// A longer length of time, such as `14d`. A day has 24 hours.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Age(pub String);

schema!(Age, {
    "type": "string",
    "maxLength": 32,
    "x-kubernetes-validations": [{
        "rule": "self.matches('^([0-9]{1,4}w)?([0-9]{1,5}d)?([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$') && self.matches('[1-9]')",
        "message": "must be a time above zero in weeks, days, hours, minutes or seconds, such as 14d, 2w or 1h30m",
    }],
});

impl Age {
    pub fn duration(&self) -> Result<jiff::SignedDuration, String> {
        let length = |span: jiff::Span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours());
        let length = self.0.parse().and_then(length).ok().filter(|time| time.as_secs() > 0);
        length.ok_or_else(|| {
            format!("`{}` is not a time of a second or more: write one such as 90s or 14d", self.0)
        })
    }
}

/// A point in time, with its zone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Moment(pub String);

schema!(Moment, {
    "type": "string",
    "maxLength": 40,
    "x-kubernetes-validations": [{
        "rule": "self.matches('^[0-9]{4}-[0-9]{2}-[0-9]{2}[Tt ][0-9]{2}:[0-9]{2}(:[0-9]{2}([.][0-9]{1,9})?)?([Zz]|[-+][0-9]{2}(:[0-9]{2})?)$')",
        "message": "must be a date, a time and its zone, such as 2026-03-01T09:30:00Z or 2026-03-01T10:30:00+01:00; \
                    `holdfast backups` shows the times that can be restored",
    }],
});

impl Moment {
    pub fn timestamp(&self) -> Result<jiff::Timestamp, String> {
        let text = self.0.trim();
        text.parse().map_err(|_| match text.parse::<jiff::civil::DateTime>() {
            Ok(time) => format!(
                "the time {text:?} has no zone: write {time}Z for UTC, or such as {time}+01:00"
            ),
            Err(_) => format!("{text:?} is not a time: write one such as 2026-03-01T09:30:00Z"),
        })
    }
}

/// The schema of a field that names another object.
#[derive(JsonSchema)]
#[schemars(inline, description = "", extend("maxLength" = 253, "x-kubernetes-validations" = [{
    "rule": "self.matches('^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$')",
    "message": "must be the name of an object in this namespace: lower-case letters, digits, dashes and dots",
}]))]
pub struct ObjectName(pub String);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_as_servers_print_it_and_needs_its_zone() {
        let read = |text: &str| Moment(text.into()).timestamp();
        for text in
            ["2026-03-01T09:30:00Z", "2026-03-01 10:30:00.000+01", "2026-03-01t04:00-05:30\n"]
        {
            assert_eq!(read(text).unwrap().to_string(), "2026-03-01T09:30:00Z", "{text}");
        }
        assert!(read("2026-03-01 09:30").unwrap_err().contains("write 2026-03-01T09:30:00Z"));
        assert!(read("2026-02-30T09:30:00Z").unwrap_err().contains("is not a time"));
    }

    #[test]
    fn an_age_has_days_and_weeks_but_no_months() {
        let seconds = |text: &str| Age(text.into()).duration().ok().map(|time| time.as_secs());
        assert_eq!(["1w1d", "1h30m", "90s"].map(seconds), [8 * 86_400, 5400, 90].map(Some));
        assert_eq!(["1mo", "0s", "-1d", "14", ""].map(seconds), [None; 5]);
    }

    #[test]
    fn a_version_needs_no_quotes() {
        for json in ["17", r#""17""#, r#""17.6""#, r#""17-trixie""#] {
            let Version(version) = serde_json::from_str(json).unwrap();
            assert_eq!(crate::database::Kind::Postgres.series(&version.to_string()), "17");
        }
    }

    #[test]
    fn every_form_that_the_schema_admits_is_a_duration() {
        let millis = ["500ms", "1.5s", "1m30s", "2h", "1s200ms"]
            .map(|text| Period(text.into()).duration().unwrap().as_millis());
        assert_eq!(millis, [500, 1500, 90_000, 7_200_000, 1200]);
        assert!(Period("-2s".into()).duration().is_err());
    }

    #[test]
    fn fuzzed_times_survive_printing() {
        holdfast_fuzz::text(&["2026-03-01 10:30:00.25+01", "1w2d3h", "1m30.5s"], |text| {
            let moment = Moment(text.into()).timestamp().ok();
            let (age, period) =
                (Age(text.into()).duration().ok(), Period(text.into()).duration().ok());
            assert!(moment.is_none_or(|time| Moment(time.to_string()).timestamp() == Ok(time)));
            assert!(age.is_none_or(|age| age.as_secs() > 0));
            (moment.is_some() || age.is_some() || period.is_some()).then_some(())
        });
    }
}
