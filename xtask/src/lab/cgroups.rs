//! Each node's control groups: children of the caller's own, which the node sees as its root.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};

use super::{Host, Node};
use crate::cmd;
use crate::shell::{Run, wait_for};

const ROOT: &str = "/sys/fs/cgroup";
/// On cgroup v2, a group that hands controllers to children keeps its processes in this leaf.
const LEAF: &str = "holdfast-lab-processes";

#[derive(Debug, PartialEq)]
struct Hierarchy {
    /// As `/proc/self/cgroup` names them. Empty for cgroup v2.
    controllers: String,
    /// The caller's group, from the root of the hierarchy.
    group: String,
}

impl Hierarchy {
    fn mount_point(&self) -> PathBuf {
        Path::new(ROOT).join(self.controllers.trim_start_matches("name="))
    }
}

/// The hierarchies that the kubelet will use. A hybrid machine counts as cgroup v1.
fn hierarchies(membership: &str, unified: bool) -> Vec<Hierarchy> {
    let parse = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let group = group.trim_end_matches(LEAF).trim_matches('/');
        Some(Hierarchy { controllers: controllers.into(), group: group.into() })
    };
    membership
        .lines()
        .filter_map(parse)
        .filter(|found| found.controllers.is_empty() == unified)
        .collect()
}

/// Moves this process into the node's groups, and mounts them as all there is.
pub(super) fn enter(node: Node) -> Result<()> {
    let unified = Path::new(ROOT).join("cgroup.controllers").exists();
    let mut hierarchies = hierarchies(&std::fs::read_to_string("/proc/self/cgroup")?, unified);
    hierarchies.retain(|hierarchy| hierarchy.mount_point().exists());

    let mut made = String::new();
    for hierarchy in &hierarchies {
        let parent = hierarchy.mount_point().join(&hierarchy.group);
        let group = parent.join(format!("holdfast-{node}"));
        std::fs::create_dir_all(&group)?;
        made += &format!("{}\n", group.display());
        std::fs::write(list_file(node), &made)?;
        for inherited in ["cpuset.cpus", "cpuset.mems"] {
            if !unified && group.join(inherited).exists() {
                std::fs::write(group.join(inherited), std::fs::read(parent.join(inherited))?)?;
            }
        }
        std::fs::write(group.join("cgroup.procs"), "0")?;
    }

    unshare(CloneFlags::CLONE_NEWCGROUP)?;
    cmd!("mount", "-t", "sysfs", "sysfs", "/sys").run()?;
    if unified {
        cmd!("mount", "-t", "cgroup2", "cgroup2", ROOT).run()?;
        return delegate(Path::new(ROOT));
    }
    cmd!("mount", "-t", "tmpfs", "tmpfs", ROOT).run()?;
    for hierarchy in &hierarchies {
        let options = hierarchy.controllers.replace("name=", "none,name=");
        std::fs::create_dir(hierarchy.mount_point())?;
        cmd!("mount", "-t", "cgroup", "-o", options, "cgroup", hierarchy.mount_point()).run()?;
    }
    Ok(())
}

/// On cgroup v2, lets children of the caller's group use its controllers.
pub(super) fn prepare_caller() -> Result<()> {
    if !Path::new(ROOT).join("cgroup.controllers").exists() {
        return Ok(());
    }
    let membership = std::fs::read_to_string("/proc/self/cgroup")?;
    hierarchies(&membership, true)
        .iter()
        .try_for_each(|own| delegate(&Path::new(ROOT).join(&own.group)))
}

fn delegate(group: &Path) -> Result<()> {
    let available = std::fs::read_to_string(group.join("cgroup.controllers"))?;
    let wanted: Vec<_> = available.split_whitespace().map(|name| format!("+{name}")).collect();
    wait_for(&format!("{} to hand out its controllers", group.display()), || {
        // Only the machine's root group, which has no type, may hold processes as well.
        if group.join("cgroup.type").exists() {
            std::fs::create_dir_all(group.join(LEAF))?;
            for pid in std::fs::read_to_string(group.join("cgroup.procs"))?.lines() {
                std::fs::write(group.join(LEAF).join("cgroup.procs"), pid)?;
            }
        }
        Ok(std::fs::write(group.join("cgroup.subtree_control"), wanted.join(" "))?)
    })
}

/// Removes the node's groups, wherever the caller that started it was.
pub(super) fn remove(node: Node) -> Result<()> {
    let made = std::fs::read_to_string(list_file(node)).unwrap_or_default();
    made.lines().try_for_each(|group| {
        wait_for("a control group to empty", || remove_tree(Path::new(group)))
    })
}

fn list_file(node: Node) -> PathBuf {
    Host::Node(node).dir().join("cgroups")
}

fn remove_tree(group: &Path) -> Result<()> {
    if !group.exists() {
        return Ok(());
    }
    for entry in std::fs::read_dir(group)? {
        let path = entry?.path();
        if path.is_dir() {
            remove_tree(&path)?;
        }
    }
    std::fs::remove_dir(group).with_context(|| format!("cannot remove {}", group.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hybrid_machine_uses_its_v1_hierarchies() {
        let found = hierarchies("3:name=systemd:/a\n2:cpu,cpuacct:/\n0::/a\n", false);
        let mounts: Vec<_> = found.iter().map(|one| one.mount_point().join(&one.group)).collect();
        assert_eq!(
            mounts,
            ["/sys/fs/cgroup/systemd/a", "/sys/fs/cgroup/cpu,cpuacct"].map(PathBuf::from)
        );
    }

    #[test]
    fn a_caller_that_was_moved_to_the_leaf_keeps_its_group() {
        let before = hierarchies("0::/user.slice/s.scope\n", true);
        assert_eq!(before[0].group, "user.slice/s.scope");
        assert_eq!(hierarchies(&format!("0::/user.slice/s.scope/{LEAF}\n"), true), before);
    }
}
