//! `holdfast repo`: reading a repository with nothing but the store and the key.

mod open;

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use holdfast_api::backup::archive::{self, whole_second};
use holdfast_api::backup::restore::{Address, Goal, Query};
use holdfast_api::quantity;
use holdfast_engine::{engine, files};
use holdfast_plan::recovery::{self, Refusal};
use holdfast_repo::{Contents, Meter, Repository};
use serde_json::{Value, json};

use super::selection::Selection;
use super::status::one_line;
use super::{Format, Global, timeline, wait};
use open::Place;

#[derive(clap::Subcommand)]
pub enum Repo {
    /// Show its databases, their backups and the times that can be restored. This needs no key
    List(Scope),
    /// Fetch, check and decrypt every object, and look for gaps in the log
    Verify(Scope),
    /// Write a data folder that the database's own server can start on, for etcd a snapshot, or a logical backup's SQL
    Extract {
        #[command(flatten)]
        place: Place,
        /// The folder to write, which must be new or empty
        folder: PathBuf,
        #[command(flatten)]
        selection: Selection,
    },
}

#[derive(clap::Args)]
pub struct Scope {
    #[command(flatten)]
    place: Place,
    /// Only this database: NAME or NAMESPACE/NAME
    #[arg(long)]
    source: Option<String>,
}

impl Repo {
    pub async fn run(self, global: &Global) -> Result<()> {
        let (format, namespace) = (global.output, global.namespace.as_deref());
        match self {
            Repo::List(scope) => {
                list(&scope.read(namespace, Repository::outlines).await?.1, format)
            }
            Repo::Verify(scope) => {
                let (repository, lineages) = scope.read(namespace, Repository::lineages).await?;
                verify(&repository, &lineages, format).await
            }
            Repo::Extract { place, folder, selection } => {
                extract(&place.open()?, folder, namespace, &selection, format).await
            }
        }
    }
}

impl Scope {
    async fn read(
        &self,
        namespace: Option<&str>,
        lineages_of: impl AsyncFn(&Repository, &Address) -> Result<Vec<Contents>>,
    ) -> Result<(Repository, Vec<Contents>)> {
        let (repository, mut lineages) = (self.place.open()?, Vec::new());
        for database in databases(&repository, namespace, self.source.as_deref()).await? {
            lineages.extend(lineages_of(&repository, &database).await?);
        }
        Ok((repository, lineages))
    }
}

/// The databases that `source` may mean. There is at least one.
async fn databases(
    repository: &Repository,
    namespace: Option<&str>,
    source: Option<&str>,
) -> Result<Vec<Address>> {
    let all = repository.databases().await?;
    ensure!(
        !all.is_empty(),
        "there is no database here: the URL must end where the Repository's prefix does"
    );
    let meant = |one: &&Address| {
        source == Some(&one.to_string())
            || source.is_none_or(|name| name == one.name)
                && namespace.is_none_or(|own| own == one.namespace)
    };
    let found: Vec<_> = all.iter().filter(meant).cloned().collect();
    ensure!(
        !found.is_empty(),
        "there is no such database here: name one of {} with --source",
        names(&all)
    );
    Ok(found)
}

fn names(databases: &[Address]) -> String {
    one_line(&databases.iter().map(Address::to_string).collect::<Vec<_>>().join(", "))
}

fn list(lineages: &[Contents], format: Format) -> Result<()> {
    let (mut text, mut listed) = (String::new(), Vec::<Value>::new());
    for family in lineages.chunk_by(|one, next| one.folder.database == next.folder.database) {
        let database = &family[0].folder.database;
        let windows: Vec<_> =
            family.iter().flat_map(|contents| contents.lineage.windows()).collect();
        let manifests = || {
            family
                .iter()
                .flat_map(|contents| contents.manifests.iter().map(move |one| (contents, one)))
        };
        let times: Vec<_> = manifests().map(|(_, (_, manifest))| manifest.finished_at).collect();
        let last = family.iter().filter_map(|contents| contents.lineage.last_active()).max();

        writeln!(text, "{} {}", database.kind, one_line(&database.to_string()))?;
        writeln!(text, "{}", timeline::draw(&windows, &times, last.unwrap_or_default()))?;
        writeln!(text, "  LINEAGE\tID\tFINISHED\tVERSION\tPOSITION\tSIZE\tBUILDS ON\tDRILL\tKEY")?;
        let mut backups = Vec::new();
        for (contents, (id, manifest)) in manifests() {
            let (lineage, version) = (&contents.lineage.id, &manifest.description.version);
            let position = engine(database.kind).format_offset(manifest.description.log_end);
            let (finished, size) = (
                whole_second(manifest.finished_at).0.to_string(),
                quantity::display(manifest.stored_bytes),
            );
            let key = manifest.recipient.as_deref().unwrap_or("-");
            let alone = if manifest.is_logical() { "(logical)" } else { "-" };
            let parent = manifest.parents.last().map_or(alone, String::as_str);
            let mut bases = contents.lineage.backups.iter().chain(&contents.lineage.dumps);
            let drill = bases.find(|base| base.id == *id).and_then(|base| match base.is_sound() {
                true => base.proven_at().map(|_| "Passed"),
                false => Some("Damaged"),
            });
            let shown = drill.unwrap_or("-");
            let cells = [lineage, id, &finished, version, &position, &size, parent, shown, key]
                .map(one_line);
            writeln!(text, "  {}", cells.join("\t"))?;
            backups.push(json!({"lineage": lineage, "backupID": id, "position": position, "drill": drill, "manifest": manifest}));
        }
        let damage: Vec<_> = family.iter().flat_map(|contents| &contents.damage).collect();
        damage.iter().try_for_each(|why| writeln!(text, "  Warning: {}", one_line(why)))?;
        writeln!(text)?;
        listed.push(
            json!({"database": database, "windows": windows, "backups": backups, "damage": damage}),
        );
    }
    format.print(&listed, &(text + timeline::LEGEND))
}

async fn verify(repository: &Repository, lineages: &[Contents], format: Format) -> Result<()> {
    let meter = Meter::default();
    lineages.iter().for_each(|contents| meter.expect(contents.bytes()));
    let read_all = async {
        let mut problems = Vec::new();
        for contents in lineages {
            let (database, lineage) = (contents.folder.database.clone(), &contents.lineage);
            let engine = engine(database.kind);
            // One that another has followed may rightly end before its first backup.
            if !lineages.iter().any(|other| other.lineage.follows.contains(&lineage.id)) {
                let query = Query::new(database, Goal::EndOfLog);
                let planned = recovery::plan(std::slice::from_ref(lineage), &query, &|offset| {
                    engine.format_offset(offset)
                });
                problems.extend(planned.err().and_then(Refusal::why));
            }
            problems.extend(
                repository.verify(contents, &meter, |offset| engine.format_offset(offset)).await,
            );
        }
        Ok(problems)
    };
    let problems = wait::metered("reading", &meter, read_all).await?;
    let backups: usize = lineages.iter().map(|contents| contents.manifests.len()).sum();
    let chunks: usize = lineages.iter().map(|contents| contents.lineage.chunks.len()).sum();
    let mut text: String = problems.iter().map(|problem| one_line(problem) + "\n").collect();
    write!(text, "Backups: {backups}. Chunks of log: {chunks}. Problems: {}.", problems.len())?;
    format.print(&json!({"backups": backups, "chunks": chunks, "problems": problems}), &text)?;
    ensure!(problems.is_empty(), "not all of the repository can be restored");
    Ok(())
}

async fn extract(
    repository: &Repository,
    folder: PathBuf,
    namespace: Option<&str>,
    selection: &Selection,
    format: Format,
) -> Result<()> {
    let found = databases(repository, namespace, selection.source.as_deref()).await?;
    let [database] = &found[..] else {
        bail!("name one of these with --source: {}", names(&found))
    };
    let engine = engine(database.kind);
    let asked = selection
        .choice()
        .and_then(|choice| Ok((choice.goal(|text| engine.parse_position(text))?, choice)));
    let query = match asked {
        Ok((goal, choice)) => Query {
            lineage: choice.lineage,
            backup_id: choice.backup_id,
            ..Query::new(database.clone(), goal)
        },
        Err(why) => {
            let lineages = repository.lineages(database).await?;
            let windows: Vec<_> =
                lineages.iter().flat_map(|contents| contents.lineage.windows()).collect();
            bail!("{why}. {database} {}", archive::can_restore(&windows));
        }
    };
    let planned = holdfast_engine::plan(repository, &query).await?;
    let mut recovery = planned.map_err(|refusal| {
        anyhow!(
            refusal.why().map_or(format!("the repository holds no backup of {database}"), |why| {
                one_line(&why)
            })
        )
    })?;

    let existed = folder.exists();
    ensure!(
        !existed || files::list(&folder)?.is_empty(),
        "{} is not empty: name a new folder",
        folder.display()
    );
    let meter = recovery.meter.clone();
    let work = async {
        if recovery.manifest.is_logical() {
            return holdfast_engine::extract_dump(&recovery, &folder)
                .await
                .map(|()| recovery.plan.end);
        }
        holdfast_engine::unpack(engine, &mut recovery, &folder).await?;
        engine.add_log(&folder, &recovery).await
    };
    let end = match wait::metered("extracting", &meter, work).await {
        Ok(end) => end,
        Err(error) => {
            // Half a data folder could be taken for a whole one.
            let written =
                files::list(&folder).unwrap_or_default().into_iter().map(|name| folder.join(name));
            let mut leftovers = written.chain((!existed).then(|| folder.clone()));
            leftovers
                .try_for_each(|path| files::remove(&path))
                .with_context(|| format!("{error:#}"))?;
            return Err(error);
        }
    };
    let (origin, backup) =
        (recovery.origin(engine.format_offset(end)), &recovery.manifest.description);
    let advice = match backup.loaded_bytes {
        Some(_) => {
            format!("Give dump.sql in {} to the client of an empty server.", folder.display())
        }
        None => engine.how_to_start(&one_line(&backup.version), &folder),
    };
    let text = format!("{origin}.\n{advice}");
    format.print(&origin, &text)
}
