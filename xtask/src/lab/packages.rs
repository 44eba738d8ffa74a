//! Installing the programs that the lab runs, from Debian, conda-forge, npm and PyPI.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::cache_dir;
use crate::cmd;
use crate::shell::{Run, which};

const DEBIAN: [&str; 19] = [
    "age",
    "binutils",
    "busybox-static",
    "conntrack",
    "containerd",
    "containernetworking-plugins",
    "curl",
    "debian-archive-keyring",
    "etcd-server",
    "iproute2",
    "iptables",
    "lua5.1",
    "mmdebstrap",
    "openssl",
    "procps",
    "prometheus",
    "runc",
    "xfsprogs",
    "zstd",
];

const CONDA: [&str; 9] = [
    "kubernetes-server=1.34",
    "kubernetes-node=1.34",
    "kubernetes-client=1.34",
    "kubernetes-helm=4",
    "coredns",
    "minio-server",
    "nodejs=22",
    "python=3.12",
    "pip",
];

/// The emulators of Azure's and Google's stores, for npm and for pip.
const AZURITE: &str = "azurite@3.37.0";
const GCS_EMULATOR: &str = "gcp-storage-emulator==2026.7.19";

pub fn install() -> Result<()> {
    ensure!(
        which("apt-get").is_some(),
        "The lab installs Debian packages: run it on Debian 12 or later, or in a virtual machine that does."
    );
    ensure!(
        Path::new("/dev/loop-control").exists(),
        "The lab's volumes need loop devices: load them with `modprobe loop`."
    );
    from_debian(&DEBIAN)?;
    install_tools()
}

pub(super) fn from_debian(packages: &[&str]) -> Result<()> {
    let known = cmd!("dpkg-query", "-W", "-f=${db:Status-Status} ${Package}\n").read()?;
    let installed =
        |package: &str| known.lines().any(|line| line.strip_prefix("installed ") == Some(package));
    // Docker's containerd.io brings these two, and apt would remove it to install Debian's.
    let provided =
        |package: &str| ["containerd", "runc"].contains(&package) && installed("containerd.io");
    let missing: Vec<_> =
        packages.iter().copied().filter(|name| !installed(name) && !provided(name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("lab: installing {}", missing.join(", "));
    cmd!("apt-get", "update", "-q").run()?;

    // Debian starts a service when it installs one, unless this file says no.
    let policy = Path::new("/usr/sbin/policy-rc.d");
    let ours = !policy.exists();
    if ours {
        std::fs::write(policy, "#!/bin/sh\nexit 101\n")?;
        std::fs::set_permissions(policy, PermissionsExt::from_mode(0o755))?;
    }
    let result = cmd!("apt-get", "install", "-yq", "--no-install-recommends", "--no-remove")
        .args(&missing)
        .env("DEBIAN_FRONTEND", "noninteractive")
        .run();
    if ours {
        std::fs::remove_file(policy)?;
    }
    result?;
    // Nor should they start at the next boot. The lab runs its own copies.
    if Path::new("/run/systemd/system").exists() {
        for (package, unit) in
            [("etcd-server", "etcd"), ("containerd", "containerd"), ("prometheus", "prometheus")]
        {
            if missing.contains(&package) {
                cmd!("systemctl", "disable", unit).run()?;
            }
        }
    }
    Ok(())
}

fn install_tools() -> Result<()> {
    let tools = cache_dir().join("tools");
    let stamp = tools.join("installed");
    let wanted = [&CONDA[..], &[AZURITE, GCS_EMULATOR]].concat().join(", ");
    if std::fs::read_to_string(&stamp).is_ok_and(|installed| installed == wanted) {
        return Ok(());
    }
    eprintln!("lab: installing {wanted}");
    from_conda(&tools, &CONDA.map(str::to_owned))?;
    cmd!(
        tools.join("bin/npm"),
        "install",
        "--global",
        "--ignore-scripts",
        "--prefix",
        tools,
        AZURITE
    )
    .env("PATH", super::search_path())
    .run()?;
    cmd!(tools.join("bin/pip"), "install", GCS_EMULATOR).run()?;
    Ok(std::fs::write(stamp, wanted)?)
}

/// Replaces `folder` with the packages of conda-forge that the `arguments` name.
pub(super) fn from_conda(folder: &Path, arguments: &[String]) -> Result<()> {
    let micromamba = which("micromamba").context(
        "The lab gets Kubernetes from conda-forge: install micromamba and put it on the PATH.",
    )?;
    cmd!("rm", "-rf", folder).run()?;
    cmd!(micromamba, "create", "-yq", "--override-channels", "-c", "conda-forge", "-p", folder)
        .args(arguments)
        .env("MAMBA_ROOT_PREFIX", cache_dir().join("conda"))
        .run()
}
