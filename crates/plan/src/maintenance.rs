//! Whether a database's instances may be restarted now.

use holdfast_api::database::maintenance::MaintenanceWindow;
use jiff::Timestamp;

use crate::schedule::Timetable;

/// When the next window opens, unless one is open `now` or there is none.
pub fn closed_until(
    windows: &[MaintenanceWindow],
    created: Timestamp,
    now: Timestamp,
) -> Result<Option<Timestamp>, String> {
    let opening = |window: &MaintenanceWindow| {
        let timetable =
            Timetable::parse_fields(&window.schedule, window.time_zone.as_deref(), created)?;
        let length = window.duration.duration().map_err(|why| format!("duration: {why}"))?;
        let earliest = now.checked_sub(length).unwrap_or(Timestamp::MIN);
        Ok(timetable.after(earliest.max(Timestamp::UNIX_EPOCH)))
    };
    let openings = windows.iter().enumerate().map(|(number, window)| {
        opening(window).map_err(|why: String| format!("spec.maintenanceWindows[{number}].{why}"))
    });
    let openings: Vec<_> = openings.collect::<Result<_, _>>()?;
    Ok(openings.into_iter().flatten().min().filter(|opening| *opening > now))
}

#[cfg(test)]
mod tests {
    use holdfast_api::scalar::Age;

    use super::*;

    fn window(schedule: &str, duration: &str) -> MaintenanceWindow {
        let time_zone = Some("Europe/Berlin".into());
        MaintenanceWindow { schedule: schedule.into(), duration: Age(duration.into()), time_zone }
    }

    #[test]
    fn a_window_is_open_from_its_start_for_its_duration_in_its_zone() {
        let windows = [window("0 23 * * 6", "3h"), window("0 4 * * 3", "1h")];
        let closed = |now: &str| {
            let until = closed_until(&windows, Timestamp::UNIX_EPOCH, now.parse().unwrap());
            until.unwrap().map(|time| time.to_string())
        };
        assert_eq!(closed("2026-01-03T21:59:59Z").unwrap(), "2026-01-03T22:00:00Z");
        assert_eq!([closed("2026-01-03T22:00:00Z"), closed("2026-01-04T00:59:59Z")], [None, None]);
        assert_eq!(closed("2026-01-04T01:00:00Z").unwrap(), "2026-01-07T03:00:00Z");
        assert_eq!(closed_until(&[], Timestamp::UNIX_EPOCH, Timestamp::UNIX_EPOCH), Ok(None));
    }

    #[test]
    fn a_window_that_never_comes_is_named() {
        let windows = [window("@daily", "9999w"), window("0 0 30 2 *", "1h")];
        let why = closed_until(&windows, Timestamp::UNIX_EPOCH, Timestamp::UNIX_EPOCH).unwrap_err();
        assert!(why.starts_with("spec.maintenanceWindows[1].schedule"), "{why}");
    }
}
