//! Tablespaces: folders beside the data folder, which the links in its `pg_tblspc` name.
//!
//! A backup or a clone arrives with a folder in the place of each link, as the server can use too, and
//! with a [`NOTE`] of where those were. [`settle`] moves them there.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use walkdir::WalkDir;

use super::needs;
use super::sql::HOME;
use crate::files;

pub const LINKS: &str = "pg_tblspc";
/// In the data folder. It is removed last, so a move that was cut short is finished at the next start.
pub const NOTE: &str = "holdfast_tablespaces.json";
/// Without this, a server refuses a folder in the place of a link.
pub const IN_PLACE: &str = "allow_in_place_tablespaces = on\n";
/// On the volume: for those whose own location is not fit, and for those of a clone under way.
const SPARE: &str = "tablespaces";
const ARRIVING: &str = "tablespaces-arriving";

/// By the tablespace's OID.
pub type Locations = BTreeMap<u32, PathBuf>;

/// What a server says of its own.
pub async fn ask(connection: &str) -> Result<Locations> {
    let query = "SELECT coalesce(json_object_agg(oid, location), '{}')
                 FROM pg_tablespace, pg_tablespace_location(oid) location WHERE location LIKE '/%'";
    needs::ask(connection, HOME, query).await
}

/// Where the links lead. A folder in the place of one leads to itself.
pub fn list(data: &Path) -> Result<Locations> {
    let links = data.join(LINKS);
    let names = if links.exists() { files::list(&links)? } else { Vec::new() };
    let located = names.iter().filter_map(|name| {
        let link = links.join(name);
        Some((name.parse().ok()?, std::fs::read_link(&link).unwrap_or(link)))
    });
    Ok(located.collect())
}

/// The major version, if this is the name of the folder that a server makes in a location.
pub fn version_of(folder: &Path) -> Option<u32> {
    let (major, catalog) = folder.file_name()?.to_str()?.strip_prefix("PG_")?.split_once('_')?;
    catalog.parse::<u32>().ok().filter(|_| catalog.len() == 9).and(major.parse().ok())
}

/// The versions' folders in a location. One that does not exist has none.
pub fn contents(location: &Path) -> Result<Vec<PathBuf>> {
    let names = if location.try_exists()? { files::list(location)? } else { Vec::new() };
    let paths = names.iter().map(|name| location.join(name));
    Ok(paths.filter(|path| version_of(path).is_some()).collect())
}

/// Those of every tablespace.
pub fn folders(data: &Path) -> Result<Vec<PathBuf>> {
    Ok(list(data)?.values().map(|at| contents(at)).collect::<Result<Vec<_>>>()?.concat())
}

/// A link or a mount below the volume may lead off it. The location need not exist yet.
pub fn is_on(volume: &Path, location: &Path) -> bool {
    let device = |path: &Path| path.metadata().ok().map(|found| found.dev());
    location.starts_with(volume)
        && !location.components().any(|part| part == Component::ParentDir)
        && location.ancestors().find_map(device) == device(volume)
}

/// One that was outside the volume, and whose files have gone with the last pod.
pub fn lost(volume: &Path, data: &Path) -> Result<Option<PathBuf>> {
    let mut linked = list(data)?.into_values().filter(|location| !location.starts_with(data));
    Ok(linked.find(|location| {
        !is_on(volume, location) && contents(location).is_ok_and(|found| found.is_empty())
    }))
}

/// With no server running: makes each a link to a folder that exists. None stays inside the data
/// folder, which an upgrade replaces, and none that arrives is put outside the volume.
pub fn settle(volume: &Path, data: &Path) -> Result<()> {
    let note = data.join(NOTE);
    let mut moves: Locations = match std::fs::read(&note) {
        Err(error) if error.kind() == ErrorKind::NotFound => Locations::new(),
        json => serde_json::from_slice(&json?).with_context(|| format!("{NOTE} is damaged"))?,
    };
    for (oid, location) in list(data)? {
        if location.starts_with(data) {
            moves.entry(oid).or_insert(location);
        } else {
            // The server can start without the files, but replay cannot go on without the folder.
            let _ = std::fs::create_dir_all(location);
        }
    }
    if moves.is_empty() {
        return Ok(());
    }
    for (oid, location) in &mut moves {
        if location.starts_with(data) || !is_on(volume, location) {
            *location = volume.join(SPARE).join(oid.to_string());
        }
    }
    files::replace_durably(&note, serde_json::to_vec(&moves)?)?;
    for (oid, location) in &moves {
        relocate(&data.join(LINKS).join(oid.to_string()), location)
            .with_context(|| format!("cannot move a tablespace to {}", location.display()))?;
    }
    nix::unistd::syncfs(std::fs::File::open(data)?).context("cannot sync the volume")?;
    files::remove(&note)
}

fn relocate(link: &Path, location: &Path) -> Result<()> {
    if std::fs::read_link(link).is_ok_and(|target| target == location) {
        return Ok(());
    }
    std::fs::create_dir_all(location)?;
    for folder in contents(link)? {
        let target = location.join(folder.strip_prefix(link)?);
        files::remove(&target)?;
        std::fs::rename(folder, target)?;
    }
    files::remove(link)?;
    Ok(std::os::unix::fs::symlink(location, link)?)
}

/// Removes the files of those that belonged to an earlier data folder.
pub fn remove_orphans(volume: &Path, data: &Path) -> Result<()> {
    files::remove(&volume.join(ARRIVING))?;
    // A location may be named through a link.
    let used = Vec::from_iter(list(data)?.into_values().map(|at| at.canonicalize().unwrap_or(at)));
    let mut walk = WalkDir::new(volume).same_file_system(true).into_iter();
    while let Some(entry) = walk.next() {
        // Only root may read `lost+found`.
        let Some(entry) = entry.ok().filter(|entry| entry.file_type().is_dir()) else { continue };
        let folder = entry.path();
        if folder == data {
            walk.skip_current_dir();
        } else if version_of(folder).is_some() {
            walk.skip_current_dir();
            if !used.contains(&folder.parent().unwrap_or(folder).canonicalize()?) {
                files::remove(folder)?;
            }
        }
    }
    Ok(())
}

/// An upgrade puts the new version's files beside the old one's. This keeps those of `major`.
pub fn keep_version(data: &Path, major: u32) -> Result<()> {
    folders(data)?
        .into_iter()
        .filter(|folder| version_of(folder) != Some(major))
        .try_for_each(|one| files::remove(&one))
}

/// Options for `pg_basebackup`, which would refuse a location that is not empty.
pub fn clone_options(volume: &Path, locations: &Locations) -> Vec<String> {
    let option = |(oid, location): (&u32, &PathBuf)| {
        let from = location.to_string_lossy().replace('=', r"\=");
        format!("--tablespace-mapping={from}={}/{oid}", volume.join(ARRIVING).display())
    };
    locations.iter().map(option).collect()
}

/// After such a clone.
pub fn receive(volume: &Path, data: &Path, mut locations: Locations) -> Result<()> {
    let (linked, arriving) = (list(data)?, volume.join(ARRIVING));
    locations.retain(|oid, _| linked.get(oid).is_some_and(|found| found.starts_with(&arriving)));
    if !locations.is_empty() {
        files::replace(&data.join(NOTE), serde_json::to_vec(&locations)?)?;
    }
    settle(volume, data)?;
    files::remove(&arriving)
}

/// Makes the folders of those that `data` has yet to get. Whoever needs one that cannot be made says so.
pub fn make_way(data: &Path, mut locations: Locations) -> Result<()> {
    let present = list(data)?;
    locations.retain(|oid, _| !present.contains_key(oid));
    locations.values().for_each(|location| drop(std::fs::create_dir_all(location)));
    Ok(())
}

/// The location that a server without Holdfast's library has died for lack of.
pub fn missed_in(line: &str) -> Option<&Path> {
    let (_, record) =
        line.split_once("CONTEXT:  WAL redo at ")?.1.split_once(" for Tablespace/CREATE: ")?;
    Some(Path::new(record.split_once('"')?.1.strip_suffix('"')?))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use tempfile::TempDir;

    use super::*;

    const VERSION: &str = "PG_17_202406281";

    struct Volume {
        _folder: TempDir,
        outside: PathBuf,
        root: PathBuf,
        data: PathBuf,
    }

    fn volume() -> Volume {
        let folder = TempDir::new().unwrap();
        let [outside, root] = ["outside", "volume"].map(|name| folder.path().join(name));
        let data = root.join("postgres");
        std::fs::create_dir_all(data.join(LINKS)).unwrap();
        Volume { _folder: folder, outside, root, data }
    }

    fn fill(location: &Path, version: &str, name: &str) {
        std::fs::create_dir_all(location.join(version)).unwrap();
        std::fs::write(location.join(version).join(name), "").unwrap();
    }

    impl Volume {
        fn link(&self, oid: u32) -> PathBuf {
            self.data.join(LINKS).join(oid.to_string())
        }

        fn note(&self, locations: &Locations) {
            std::fs::write(self.data.join(NOTE), serde_json::to_vec(locations).unwrap()).unwrap();
        }
    }

    #[test]
    fn what_arrives_goes_to_its_location_only_if_that_is_safe_on_the_volume() {
        let volume = volume();
        let Volume { outside, root, data, .. } = &volume;
        let noted = [root.join("a/b"), outside.clone(), root.join("../outside"), data.join("in")];
        fill(&noted[0], VERSION, "stale");
        (1..=5).for_each(|oid| fill(&volume.link(oid), VERSION, "table"));
        volume.note(&(1..).zip(noted.clone()).collect());
        fill(&data.join("own"), VERSION, "table");
        symlink(data.join("own"), volume.link(6)).unwrap();

        settle(root, data).unwrap();
        let spare = (2..=6).map(|oid| (oid, root.join(format!("tablespaces/{oid}"))));
        assert_eq!(list(data).unwrap(), spare.chain([(1, noted[0].clone())]).collect());
        for oid in 1..=6 {
            assert_eq!(files::list(&volume.link(oid).join(VERSION)).unwrap(), ["table"]);
        }
        assert!(!outside.exists() && !data.join(NOTE).exists());
    }

    #[test]
    fn a_move_that_was_cut_short_is_finished() {
        let volume = volume();
        let locations: Locations =
            (1..=3).map(|oid| (oid, volume.root.join(format!("t{oid}")))).collect();
        locations.values().for_each(|location| fill(location, VERSION, "table"));
        std::fs::create_dir(volume.link(1)).unwrap();
        symlink(&locations[&3], volume.link(3)).unwrap();
        volume.note(&locations);

        settle(&volume.root, &volume.data).unwrap();
        assert_eq!(list(&volume.data).unwrap(), locations);
        assert!((1..=3).all(|oid| volume.link(oid).join(VERSION).join("table").exists()));
    }

    #[test]
    fn only_the_files_of_orphans_and_of_other_versions_are_removed() {
        let volume = volume();
        let [used, orphan] = ["used", "deep/orphan"].map(|name| volume.root.join(name));
        for version in [VERSION, "PG_16_202307071", "PG_notes"] {
            [&used, &orphan, &volume.link(2)].iter().for_each(|at| fill(at, version, "table"));
        }
        symlink(&used, volume.root.join("alias")).unwrap();
        symlink(volume.root.join("alias"), volume.link(1)).unwrap();

        remove_orphans(&volume.root, &volume.data).unwrap();
        assert_eq!(files::list(&orphan).unwrap(), ["PG_notes"]);
        assert_eq!([&used, &volume.link(2)].map(|at| contents(at).unwrap().len()), [2, 2]);
        keep_version(&volume.data, 17).unwrap();
        assert_eq!(files::list(&used).unwrap(), [VERSION, "PG_notes"]);
    }

    #[test]
    fn one_outside_the_volume_is_lost_once_it_has_no_files() {
        let volume = volume();
        let Volume { outside, root, data, .. } = &volume;
        symlink(outside, volume.link(1)).unwrap();
        settle(root, data).unwrap();
        assert_eq!(lost(root, data).unwrap().as_ref(), Some(outside));
        fill(outside, VERSION, "table");
        assert_eq!(lost(root, data).unwrap(), None);
    }

    #[test]
    fn a_location_that_cannot_be_read_is_not_taken_for_an_empty_one() {
        let volume = volume();
        assert!(contents(&volume.outside).unwrap().is_empty());
        std::fs::write(&volume.outside, "").unwrap();
        assert!(contents(&volume.outside).is_err());
    }

    #[test]
    fn the_location_is_read_from_the_servers_complaint() {
        let line = r#"2026-01-02 [7] CONTEXT:  WAL redo at 0/3000 for Tablespace/CREATE: 16385 "/data/a "b""#;
        assert_eq!(missed_in(line), Some(Path::new(r#"/data/a "b"#)));
        assert_eq!(missed_in("CONTEXT:  WAL redo at 0/3000 for Tablespace/DROP: 16385"), None);
    }
}
