//! The moments at which a schedule runs.

use std::cmp::Ordering;

use croner::parser::{CronParser, FixedTimeRule, Seconds, Year};
use croner::{
    CivilDate, CivilDateTime, CivilTime, Cron, CronDateTime, CronError, Resolution, Weekday,
};
use holdfast_api::scalar::Age;
use jiff::civil::DateTime;
use jiff::tz::{AmbiguousOffset, TimeZone, TimeZoneDatabase};
use jiff::{SignedDuration, Timestamp, Zoned};

pub enum Timetable {
    Cron(Box<Cron>, TimeZone),
    /// So many seconds apart, counted from this second.
    Every {
        seconds: i64,
        from: i64,
    },
}

impl Timetable {
    pub fn parse(schedule: &str, zone: Option<&str>, created: Timestamp) -> Result<Self, String> {
        Self::parse_fields(schedule, zone, created).map_err(|why| format!("spec.{why}"))
    }

    /// An error starts with the field's name.
    pub(crate) fn parse_fields(
        schedule: &str,
        zone: Option<&str>,
        created: Timestamp,
    ) -> Result<Self, String> {
        let name = zone.unwrap_or("UTC");
        let zone = TimeZoneDatabase::bundled().get(name).ok().filter(|zone| !zone.is_unknown());
        let zone = zone.ok_or_else(|| {
            format!("timeZone: {name:?} is not a known zone: write one such as Europe/Berlin")
        })?;
        let fields: Vec<_> = schedule.split_whitespace().collect();
        let pattern = match fields[..] {
            ["@every", period] => {
                let period =
                    Age(period.into()).duration().map_err(|why| format!("schedule: {why}"))?;
                return Ok(Timetable::Every {
                    seconds: period.as_secs(),
                    from: created.as_second(),
                });
            }
            ["@midnight"] => "@daily".into(),
            _ => fields.join(" "),
        };
        let parser = CronParser::builder()
            .seconds(Seconds::Disallowed)
            .year(Year::Disallowed)
            .sloppy_ranges(true)
            .fixed_time_rule(FixedTimeRule::NoWildcard);
        let cron = parser.build().parse(&pattern).map_err(|error| {
            format!(
                "schedule: {pattern:?} cannot be read ({error}): write five fields, which are minute (0-59), \
                 hour (0-23), day (1-31), month (1-12) and weekday (0-6)"
            )
        })?;
        let timetable = Timetable::Cron(Box::new(cron), zone);
        match timetable.after(created) {
            Some(_) => Ok(timetable),
            None => Err(format!("schedule: {pattern:?} never comes: correct the day or the month")),
        }
    }

    /// The first slot that is later than `time`.
    pub fn after(&self, time: Timestamp) -> Option<Timestamp> {
        match self {
            Timetable::Every { seconds, from } => {
                let passed = (time.as_second() - from).max(0) / seconds;
                Timestamp::from_second(from + (passed + 1) * seconds).ok()
            }
            Timetable::Cron(cron, zone) => {
                let start = Timestamp::from_second(time.as_second()).ok()?.to_zoned(zone.clone());
                Some(cron.find_next_occurrence(&Clock(start), false).ok()?.0.timestamp())
            }
        }
    }
}

/// croner's own support is for a later major version of jiff than k8s-openapi's.
#[derive(Clone)]
struct Clock(Zoned);

impl CronDateTime for Clock {
    fn to_civil(&self) -> CivilDateTime {
        let Clock(now) = self;
        let [month, day, hour, minute, second] =
            [now.month(), now.day(), now.hour(), now.minute(), now.second()]
                .map(|part| u32::from(part.unsigned_abs()));
        let date = CivilDate::from_ymd_opt(now.year().into(), month, day);
        let parts = date.zip(CivilTime::from_hms_opt(hour, minute, second));
        parts.map(|(date, time)| CivilDateTime::new(date, time)).expect("jiff's times are valid")
    }

    fn civil_weekday(&self) -> Weekday {
        Weekday::from_days_from_sunday(
            self.0.weekday().to_sunday_zero_offset().unsigned_abs().into(),
        )
    }

    fn resolve_civil(&self, civil: CivilDateTime) -> Result<Resolution<Self>, CronError> {
        let [month, day, hour, minute, second] =
            [civil.month(), civil.day(), civil.hour(), civil.minute(), civil.second()]
                .map(|part| part as i8);
        let resolve = |year: i16| {
            let wall = DateTime::new(year, month, day, hour, minute, second, 0)?;
            let moment = self.0.time_zone().to_ambiguous_zoned(wall);
            Ok::<_, jiff::Error>(match moment.offset() {
                AmbiguousOffset::Gap { .. } => Resolution::Gap,
                AmbiguousOffset::Unambiguous { .. } => Resolution::Single(Clock(moment.earlier()?)),
                AmbiguousOffset::Fold { .. } => {
                    Resolution::Ambiguous(Clock(moment.clone().earlier()?), Clock(moment.later()?))
                }
            })
        };
        civil
            .year()
            .try_into()
            .ok()
            .and_then(|year| resolve(year).ok())
            .ok_or(CronError::InvalidDate)
    }

    fn checked_add_seconds(&self, seconds: i64) -> Option<Self> {
        self.0.checked_add(SignedDuration::from_secs(seconds)).ok().map(Clock)
    }

    fn cmp_instant(&self, other: &Self) -> Ordering {
        self.0.cmp(&other.0)
    }
}
