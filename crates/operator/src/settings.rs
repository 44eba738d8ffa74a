//! What `holdfast install` passes on to the operator.

use anyhow::{Result, ensure};
use holdfast_api::database::Kind;
use holdfast_api::{csi::controller as snapshot_controller, database::pooler};
use holdfast_compat::Family;
use k8s_openapi::api::core::v1::{LocalObjectReference, PodSpec};

use crate::compat::OlderSettings;
use crate::render::pod::verbatim;
use crate::teams::TeamSettings;

#[derive(Clone, clap::Args)]
pub struct Settings {
    /// How many Backups may run at once in the cluster
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..))]
    pub max_backups: u16,
    /// How many restore drills may run at once
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..))]
    pub max_drills: u16,
    /// Give the operator the rights that a SnapshotController needs: on the snapshot CRDs, and on every volume's snapshots
    #[arg(long, conflicts_with = "namespaces")]
    pub manage_snapshot_controller: bool,
    /// Where its controller runs [default: the operator's namespace]
    #[arg(long, value_name = "NAME", value_parser = parse_name, requires = "manage_snapshot_controller")]
    pub snapshot_controller_namespace: Option<String>,
    /// Serve only these namespaces, with no cluster-wide rights [default: all]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = parse_name)]
    pub namespaces: Vec<String>,
    /// Pull the official images from here: docker.io/library/postgres becomes PREFIX/library/postgres
    #[arg(long, value_name = "PREFIX", value_parser = parse_registry)]
    pub registry: Option<String>,
    /// Pull every image with these Secrets, which each namespace must have
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = parse_name)]
    pub image_pull_secrets: Vec<String>,
    #[command(flatten)]
    pub teams: TeamSettings,
    #[command(flatten)]
    pub older: OlderSettings,
}

pub fn parse_name(text: &str) -> Result<String, &'static str> {
    let allowed = |letter: char| matches!(letter, 'a'..='z' | '0'..='9' | '-' | '.');
    let name = text.trim();
    let is_name = name.starts_with(char::is_alphanumeric) && name.chars().all(allowed);
    is_name.then(|| name.into()).ok_or("use lower-case letters, digits and dashes")
}

fn parse_registry(text: &str) -> Result<String, &'static str> {
    let allowed = |letter: char| letter.is_ascii_alphanumeric() || "._-/:[]".contains(letter);
    let prefix = text.trim_end_matches('/');
    let is_prefix = !prefix.is_empty() && prefix.chars().all(allowed) && !prefix.contains("//");
    is_prefix.then(|| prefix.into()).ok_or("write such as mirror.example.com/hub, with no scheme")
}

impl Settings {
    pub fn is_confined(&self) -> bool {
        !self.namespaces.is_empty()
    }

    /// What the parser cannot see, since it rests on the flags' values.
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.manage_snapshot_controller || !self.older.serve.contains(&Family::OpenShift),
            "--serve openshift runs the snapshot controller: add --manage-snapshot-controller"
        );
        ensure!(
            !self.is_confined() || self.older.serve.is_empty() || self.older.skip_older_crds,
            "an operator that is confined to namespaces cannot install CRDs: see that those of --serve exist, and add --skip-older-crds"
        );
        Ok(())
    }

    /// The flags that give the same settings.
    pub(crate) fn arguments(&self) -> Vec<String> {
        let lists = [
            ("namespaces", self.namespaces.join(",")),
            ("registry", self.registry.clone().unwrap_or_default()),
            ("image-pull-secrets", self.image_pull_secrets.join(",")),
        ];
        let caps = [("max-backups", self.max_backups), ("max-drills", self.max_drills)];
        let values = caps.map(|(flag, cap)| (flag, cap.to_string())).into_iter().chain(lists);
        let home = (
            "snapshot-controller-namespace",
            self.snapshot_controller_namespace.clone().unwrap_or_default(),
        );
        let values = values.chain(self.teams.flags()).chain(self.older.flags()).chain([home]);
        let switches = [
            ("--manage-snapshot-controller", self.manage_snapshot_controller),
            ("--skip-older-crds", self.older.skip_older_crds),
        ];
        values
            .filter(|(_, value)| !value.is_empty())
            .map(|(flag, value)| verbatim(&format!("--{flag}={value}")))
            .chain(switches.into_iter().filter(|(_, is_on)| *is_on).map(|(flag, _)| flag.into()))
            .collect()
    }

    /// Fits the spec of a new pod to this cluster. Status and backups keep the images' usual names,
    /// so they hold in any other, and a new prefix restarts nothing.
    pub(crate) fn localise(&self, spec: &mut PodSpec) {
        for container in spec.init_containers.iter_mut().flatten().chain(&mut spec.containers) {
            container.image =
                container.image.take().map(|image| self.mirrored(&image).unwrap_or(image));
        }
        for name in self.image_pull_secrets.iter().cloned() {
            spec.image_pull_secrets.get_or_insert_default().push(LocalObjectReference { name });
        }
    }

    pub(crate) fn mirrored(&self, image: &str) -> Option<String> {
        let repository = |image: &str| image.split([':', '@']).next().map(str::to_owned);
        let engines = Kind::ALL.map(|kind| holdfast_engine::engine(kind).official_image(""));
        let mut official = engines
            .iter()
            .map(String::as_str)
            .chain([snapshot_controller::DEFAULT_IMAGE, pooler::DEFAULT_IMAGE]);
        let (_, path) = image.split_once('/')?;
        let prefix = self.registry.as_ref()?;
        official.any(|one| repository(one) == repository(image)).then(|| format!("{prefix}/{path}"))
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use serde_json::{Value, json};

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        settings: Settings,
    }

    fn parse(flags: &[&str]) -> Result<Settings, clap::Error> {
        Line::try_parse_from([&["x"], flags].concat()).map(|line| line.settings)
    }

    #[test]
    fn only_the_official_images_move_to_the_registry() {
        let settings = parse(&["--registry=mirror:5000/hub/", "--image-pull-secrets=a"]).unwrap();
        let pod = |images: [&str; 4], secrets: Value| -> PodSpec {
            serde_json::from_value(json!({"containers": images.map(|image| json!({"image": image})), "imagePullSecrets": secrets})).unwrap()
        };
        let others = ["docker.io/library/postgres-tools:1", "example.com/postgres:17"];
        let official =
            ["docker.io/library/postgres@sha256:a", "gcr.io/etcd-development/etcd:v3.6.0"];
        let mut spec =
            pod([official[0], official[1], others[0], others[1]], json!([{"name": "own"}]));
        settings.localise(&mut spec);
        let moved = [
            "mirror:5000/hub/library/postgres@sha256:a",
            "mirror:5000/hub/etcd-development/etcd:v3.6.0",
        ];
        let secrets = json!([{"name": "own"}, {"name": "a"}]);
        assert_eq!(spec, pod([moved[0], moved[1], others[0], others[1]], secrets));
    }

    #[test]
    fn what_could_not_work_is_refused() {
        for flags in [
            &["--registry=https://mirror"][..],
            &["--namespaces=a,,b"],
            &["--teams-url=https://teams", "--teams-secret=token"],
            &["--token-info-url=https://user:secret@auth"],
            &["--token-info-url=auth/info"],
            &["--oidc-issuer=https://auth"],
            &["--oidc-issuer=https://auth", "--oidc-audience=db", "--token-info-url=https://auth"],
            &["--token-info-url=https://auth", "--token-require=realm"],
            &["--namespaces=a", "--manage-snapshot-controller"],
        ] {
            assert!(parse(flags).is_err(), "{flags:?}");
        }
    }
}
