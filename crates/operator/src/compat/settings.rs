//! Which older operators' manifests are served, and with what.

use holdfast_compat::{Family, OlderKind};

use crate::settings::parse_name;

const DEFAULT_CLUSTER_OPERATOR: &str = "csi-snapshot-controller";

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Older operators")]
pub struct OlderSettings {
    /// Serve the manifests of these operators: coreos, zalando, grtl, openshift
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub serve: Vec<Family>,
    /// Serve only those with these labels, such as holdfast.dev/serve=true [default: all]
    #[arg(long, value_name = "SELECTOR", value_parser = parse_selector, requires = "serve")]
    pub serve_selector: Option<String>,
    /// Do not install their CRDs where those are missing
    #[arg(long, requires = "serve")]
    pub skip_older_crds: bool,
    /// Back their databases up to the Repository of this name. A namespace with none gets a copy of the operator's
    #[arg(long, value_name = "NAME", value_parser = parse_name, requires = "serve")]
    pub default_repository: Option<String>,
    /// The ClusterOperator that a CSISnapshotController reports to [default: csi-snapshot-controller]
    #[arg(long, value_name = "NAME", value_parser = parse_name, requires = "serve")]
    pub cluster_operator: Option<String>,
}

/// The API server judges the rest.
fn parse_selector(text: &str) -> Result<String, &'static str> {
    let allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_./=!,() ".contains(letter);
    let is_selector = !text.trim().is_empty() && text.chars().all(allowed);
    is_selector
        .then(|| text.into())
        .ok_or("write it as for kubectl's --selector, such as team=shop")
}

impl OlderSettings {
    /// Each once, in one order.
    pub fn families(&self) -> impl Iterator<Item = Family> {
        Family::ALL.into_iter().filter(|family| self.serve.contains(family))
    }

    pub fn kinds(&self) -> impl Iterator<Item = OlderKind> {
        self.families().flat_map(Family::kinds)
    }

    pub fn cluster_operator(&self) -> &str {
        self.cluster_operator.as_deref().unwrap_or(DEFAULT_CLUSTER_OPERATOR)
    }

    /// The flags that give the same settings, each with its value.
    pub(crate) fn flags(&self) -> [(&'static str, String); 4] {
        [
            ("serve", Vec::from_iter(self.families().map(|family| family.to_string())).join(",")),
            ("serve-selector", self.serve_selector.clone().unwrap_or_default()),
            ("default-repository", self.default_repository.clone().unwrap_or_default()),
            ("cluster-operator", self.cluster_operator.clone().unwrap_or_default()),
        ]
    }
}
