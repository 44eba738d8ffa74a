use holdfast_api::backup::archive::whole_second;
use proptest::prelude::*;

use super::*;

const DAY: SignedDuration = SignedDuration::from_hours(24);

fn at(text: &str) -> Timestamp {
    text.parse().unwrap()
}

fn timetable(schedule: &str, zone: &str) -> Result<Timetable, String> {
    Timetable::parse(schedule, Some(zone), at("2026-01-01T00:00:07Z"))
}

fn slots(timetable: &Timetable, after: Timestamp) -> impl Iterator<Item = Timestamp> {
    std::iter::successors(timetable.after(after), |slot| timetable.after(*slot))
}

fn idle(timetable: &Timetable, now: Timestamp, next: Option<Timestamp>) -> Schedule<'_> {
    Schedule { timetable, now, next, runs: &[], verify_every: Some(7 * DAY), last_drill: None }
}

fn start(schedule: Schedule) -> Start {
    match schedule.step() {
        Step::Start(start) => start,
        other => panic!("{other:?}"),
    }
}

fn drill(time: Timestamp, passed: bool) -> LastDrill {
    let time = whole_second(time);
    LastDrill { backup: "b".into(), backup_created_at: time.clone(), finished_at: time, passed }
}

#[test]
fn every_form_gives_its_next_slot() {
    for (schedule, expected) in [
        ("0 3 * * *", "2026-01-01T02:00:00Z"),
        (" 30  4\t* * sun\n", "2026-01-04T03:30:00Z"),
        ("5/20 * * * *", "2026-01-01T00:25:00Z"),
        ("0 0 15 * 5", "2026-01-01T23:00:00Z"),
        ("@hourly", "2026-01-01T01:00:00Z"),
        ("@midnight", "2026-01-01T23:00:00Z"),
        ("@weekly", "2026-01-03T23:00:00Z"),
        ("@annually", "2026-12-31T23:00:00Z"),
        ("@every 90s", "2026-01-01T00:10:37Z"),
        ("@every 1d", "2026-01-02T00:00:07Z"),
    ] {
        let next =
            timetable(schedule, "Europe/Berlin").unwrap().after(at("2026-01-01T00:10:00.5Z"));
        assert_eq!(next, Some(at(expected)), "{schedule}");
    }
}

#[test]
fn what_cannot_run_is_refused_with_the_mend() {
    for (schedule, zone, mend) in [
        ("0 0 3 * * *", "UTC", "write five fields"),
        ("61 * * * *", "UTC", "minute (0-59)"),
        ("0 0 30 2 *", "UTC", "never comes"),
        ("@every 0s", "UTC", "such as 90s"),
        ("@reboot", "UTC", "spec.schedule"),
        ("@daily", "Europe/Berlim", "such as Europe/Berlin"),
        ("@daily", "Etc/Unknown", "such as Europe/Berlin"),
    ] {
        let why = timetable(schedule, zone).err().unwrap();
        assert!(why.contains(mend), "{why}");
    }
}

#[test]
fn an_hourly_schedule_runs_each_hour_through_both_clock_changes() {
    let hourly = timetable("0 * * * *", "Europe/Berlin").unwrap();
    let year: Vec<_> = slots(&hourly, at("2026-01-01T00:00:00Z")).take(365 * 24).collect();
    assert!(year.windows(2).all(|pair| pair[1].duration_since(pair[0]).as_secs() == 3600));
}

#[test]
fn a_run_waits_for_the_last_and_starts_afresh_after_a_failure() {
    let (daily, now) = (timetable("@daily", "UTC").unwrap(), at("2026-02-01T00:00:00Z"));
    let run =
        |phase, awaits_drill| [Run { name: "last".into(), phase, awaits_drill, ..Run::default() }];
    let after = |runs| Schedule { runs, ..idle(&daily, now, Some(now)) };
    let runs = [run(Phase::Running, false), run(Phase::Completed, true), run(Phase::Failed, false)];
    assert_eq!(after(&runs[0]).step(), Step::WaitFor("last".into()));
    assert!(matches!(start(after(&runs[1])), Start { verify: false, full: false, .. }));
    assert!(matches!(start(after(&runs[2])), Start { verify: true, full: true, .. }));
    let red = drill(now, false);
    let after_red = Schedule { last_drill: Some(&red), ..after(&[]) };
    assert!(matches!(start(after_red), Start { verify: true, full: true, .. }));
}

#[test]
fn a_nightly_schedule_drills_its_first_backup_and_then_one_a_week() {
    let (nightly, mut last, mut drilled) =
        (timetable("0 3 * * *", "UTC").unwrap(), None, Vec::new());
    for (day, slot) in slots(&nightly, at("2026-02-01T00:00:00Z")).take(22).enumerate() {
        if start(Schedule { last_drill: last.as_ref(), ..idle(&nightly, slot, Some(slot)) }).verify
        {
            last = Some(drill(slot, true));
            drilled.push(day);
        }
    }
    assert_eq!(drilled, [0, 7, 14, 21]);
}

#[test]
fn history_keeps_the_latest_of_each_outcome_and_whatever_is_still_needed() {
    let run = |name: &str, phase| Run { name: name.into(), phase, ..Run::default() };
    let mut runs = vec![
        Run { awaits_drill: true, ..run("drilling", Phase::Completed) },
        Run { deletes_data: true, ..run("owning", Phase::Completed) },
        Run { failed_drill: true, ..run("red", Phase::Completed) },
        run("old", Phase::Completed),
        run("good", Phase::Completed),
    ];
    runs.extend(["f1", "f2", "f3", "f4"].map(|name| run(name, Phase::Failed)));
    runs.push(run("running", Phase::Running));
    assert_eq!(surplus(&runs, 1).iter().map(|run| &run.name).collect::<Vec<_>>(), ["old", "f1"]);
}

proptest! {
    #![proptest_config(holdfast_fuzz::seeded(256))]

    #[test]
    fn a_daily_time_comes_once_on_each_day_of_a_year(
        minute in 0..60u8,
        hour in prop_oneof![3 => 0..4u8, 1 => 4..24u8],
        zone in prop::sample::select(&["Europe/Berlin", "America/New_York", "America/Santiago", "Australia/Lord_Howe"][..]),
    ) {
        let daily = timetable(&format!("{minute} {hour} * * *"), zone).unwrap();
        let zone = jiff::tz::TimeZoneDatabase::bundled().get(zone).unwrap();
        let days: Vec<_> = slots(&daily, at("2026-01-01T00:00:00Z")).take(366).map(|slot| zone.to_datetime(slot).date()).collect();
        prop_assert!(days.windows(2).all(|pair| pair[0].tomorrow().unwrap() == pair[1]));
    }

    #[test]
    fn whenever_it_is_looked_at_it_runs_once_if_any_slot_has_passed(
        schedule in prop::sample::select(&["*/7 * * * *", "30 1,2 * * *", "@every 1000s"][..]),
        pauses in prop::collection::vec(prop_oneof![0..300i64, 0..20_000i64], 1..60),
    ) {
        let (timetable, mut now) = (timetable(schedule, "Europe/Berlin").unwrap(), at("2026-10-24T12:00:00Z"));
        let (mut next, mut last_slot) = (timetable.after(now), now);
        for pause in pauses {
            let before = now;
            now += SignedDuration::from_secs(pause);
            let step = idle(&timetable, now, next).step();
            prop_assert_eq!(step != Step::Rest, timetable.after(before).unwrap() <= now);
            if let Step::Start(start) = step {
                prop_assert!(last_slot < start.slot && start.next > Some(now));
                (next, last_slot) = (start.next, start.slot);
            }
        }
    }
}

#[test]
fn fuzzed_schedules_move_forward() {
    let samples = ["*/7 1-5,23 L * ?", "30 2 15W JAN-MAR 5#2", "@weekly", "@every 1w2d90s"];
    holdfast_fuzz::text(&samples, |schedule| {
        let now = at("2026-06-01T00:00:00Z");
        assert!(
            timetable(schedule, "Europe/Berlin").ok()?.after(now).is_none_or(|slot| slot > now)
        );
        Some(())
    });
}
