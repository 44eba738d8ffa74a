//! Drawing the times to which a database can be restored.

use holdfast_api::backup::archive::{self, Window};
use jiff::Timestamp;

use super::status::one_line;

const WIDTH: usize = 40;
pub const LEGEND: &str = "● backup   ━ can be restored   · cannot";

/// A row for each window, on one axis from the first of them to `now`.
pub fn draw(windows: &[Window], backups: &[Timestamp], now: Timestamp) -> String {
    let start = windows.iter().map(|window| window.from.0).min().unwrap_or(now);
    let column = |time: Timestamp| {
        let share = time.duration_since(start).as_secs_f64()
            / now.duration_since(start).as_secs_f64().max(1.0);
        ((share * WIDTH as f64) as usize).min(WIDTH - 1)
    };
    let row = |window: &Window| {
        let (from, until) = (window.from.0, window.until.as_ref().map_or(now, |until| until.0));
        let mut cells = ['·'; WIDTH];
        cells.iter_mut().take(column(until) + 1).skip(column(from)).for_each(|cell| *cell = '━');
        let inside = backups.iter().filter(|time| (from..=until).contains(time));
        inside.chain([&from]).for_each(|time| cells[column(*time)] = '●');
        let (bar, times) =
            (String::from_iter(cells), archive::describe(std::slice::from_ref(window)));
        format!("  {bar}  {times}, in lineage {}\n", one_line(&window.lineage))
    };
    windows.iter().map(row).collect()
}

#[cfg(test)]
mod tests {
    use holdfast_api::backup::archive::whole_second;

    use super::*;

    #[test]
    fn windows_share_one_axis_and_show_their_backups() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let window = |lineage: &str, from, until: Option<i64>| Window {
            lineage: lineage.into(),
            from: whole_second(at(from)),
            until: until.map(|until| whole_second(at(until))),
        };
        assert_eq!(
            draw(
                &[window("a", 0, Some(10)), window("b", 20, None)],
                &[at(5), at(15), at(30)],
                at(40)
            ),
            "  ●━━━━●━━━━━·····························  from 1970-01-01T00:00:00Z to 1970-01-01T00:00:10Z, in lineage a\n  \
             ····················●━━━━━━━━━●━━━━━━━━━  from 1970-01-01T00:00:20Z to now, in lineage b\n"
        );
        // A clock that is behind the database's.
        assert!(draw(&[window("a", 50, None)], &[], at(40)).contains('●'));
    }
}
