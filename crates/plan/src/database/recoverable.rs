//! The condition Recoverable.

use holdfast_api::backup::archive;
use holdfast_api::backup::repository::Location;
use holdfast_api::condition::{Reason, Verdict};
use holdfast_api::protocol::ArchiveReport;

/// `wanted` is the name in the spec, and `repository` what it stands for. `report` is the
/// primary's, and `had_window` says whether the last one that there was had an open window.
pub fn recoverable(
    wanted: Option<&str>,
    repository: Option<&Location>,
    report: Option<&ArchiveReport>,
    had_window: bool,
) -> Verdict {
    let Some(name) = wanted else {
        let why = "the log is not archived, so at most a Backup can be restored: set spec.backup.repository";
        return Verdict::no(Reason::NotArchived, why);
    };
    let Some(repository) = repository else {
        return Verdict::no(
            Reason::WaitingForRepository,
            format!("the Repository {name} does not exist"),
        );
    };
    if repository.spec.read_only {
        let why =
            format!("the Repository {name} is read-only: name another in spec.backup.repository");
        return Verdict::no(Reason::ReadOnly, why);
    }
    let Some(report) = report.filter(|report| report.recovery.repository == name) else {
        return match had_window {
            true => Verdict::yes(
                Reason::WaitingForPrimary,
                format!("it can be restored up to the last log that reached {name}"),
            ),
            false => Verdict::no(
                Reason::WaitingForPrimary,
                format!("no primary has looked into {name} yet"),
            ),
        };
    };
    let windows = &report.recovery.windows;
    let so_far = windows.last().map_or(String::new(), |last| {
        format!(
            ". It can be restored to any time {}",
            archive::describe(std::slice::from_ref(last))
        )
    });
    if let Some(damage) = report.damage.as_ref().filter(|_| report.trouble.is_none()) {
        return Verdict::no(Reason::BackupDamaged, format!("{damage}{so_far}"));
    }
    match (&report.trouble, windows.last().filter(|last| last.until.is_none())) {
        (Some(trouble), _) => Verdict::no(Reason::ArchiveFailing, format!("{trouble}{so_far}")),
        (None, None) => Verdict::no(
            Reason::TakingBackup,
            format!("waiting for a base backup in {name}{so_far}"),
        ),
        (None, Some(open)) => {
            let mut message = format!("it can be restored to any time since {}", open.from.0);
            message.extend(report.caveat.as_ref().map(|why| format!(" ({why})")));
            match repository.spec.volume {
                None => Verdict::yes(Reason::Archiving, message),
                Some(_) => Verdict::yes(
                    Reason::InsideNamespace,
                    format!(
                        "{message}, but {name} is a volume in this namespace, and is destroyed with it: prefer a bucket"
                    ),
                ),
            }
        }
    }
}
