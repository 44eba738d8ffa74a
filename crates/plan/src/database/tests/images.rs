use holdfast_api::protocol::RefusedImage;

use super::*;
use crate::database::image::{Trial, last_good, proven, refused};

fn build(requested: &str, resolved: &str) -> Build {
    Build { requested: requested.into(), resolved: resolved.into() }
}

impl Case {
    /// Each pod's tag stands for the build of its number.
    fn trials(&self) -> Vec<Trial<'_>> {
        let trials = self.instances.iter().filter_map(|instance| {
            let (pod, report) =
                (instance.pod.as_ref()?, self.record_map.reports.get(&instance.ordinal));
            let misreads = report.and_then(|report| report.sorted_otherwise.as_deref());
            let build = build(&pod.image, &pod.image.replace(':', "@"));
            Some(Trial { build, ready: pod.ready, report, misreads })
        });
        trials.collect()
    }

    fn misread(&mut self, ordinal: u8, image: &str, ready: bool) {
        self.report(ordinal).sorted_otherwise = Some("shop".into());
        let pod = self.pod(ordinal.into());
        (pod.image, pod.ready) = (image.into(), ready);
    }

    fn proven(&self, image: &str) -> Option<Build> {
        proven(&self.record_map, image, self.record_map.build.is_none(), &self.trials())
    }

    fn refused(&self, image: &str) -> Option<RefusedImage> {
        refused(&self.record_map, image, &self.trials())
    }
}

#[test]
fn a_build_is_recorded_only_once_its_server_has_worked_and_sorts_alike() {
    let mut case = Case::new();
    (case.pod(3).image, case.report(3).activity) = ("pg:2".into(), Activity::Other);
    assert_eq!(case.proven("pg:2"), None);
    case.report(3).activity = Activity::Streaming;
    assert_eq!(case.proven("pg:2"), Some(build("pg:2", "pg@2")));
    for ready in [true, false] {
        case.misread(3, "pg:2", ready);
        assert_eq!(case.proven("pg:2"), None);
    }
}

#[test]
fn a_refusal_outlasts_the_pod_that_showed_it_until_the_spec_names_another_image() {
    let mut case = Case::new();
    case.misread(3, "pg:2", false);
    case.record_map.refused_image = case.refused("pg:2");
    case.instances[2].pod = None;
    assert_eq!(case.refused("pg:2").unwrap().databases, "shop");
    assert_eq!([case.refused("pg:1"), case.refused("pg:3")], [None, None]);
}

#[test]
fn a_closed_pod_goes_back_whatever_the_others_do_and_one_that_serves_waits_for_no_window() {
    let mut case = Case { closed_until: Some(Timestamp::UNIX_EPOCH), ..Case::new() };
    case.misread(3, "pg:2", true);
    case.pod(3).outdated = true;
    assert_eq!(case.actions(), [Action::DeletePod(3)]);
    (case.pod(2).ready, case.pod(2).agent_runs) = (false, false);
    assert_eq!(case.actions(), []);
    case.pod(3).ready = false;
    assert_eq!(case.actions(), [Action::DeletePod(3)]);
    case.instances[2].pod = None;
    assert_eq!(case.actions(), [create(3, "pg:1", "pg@1")]);
}

#[test]
fn a_recorded_build_that_sorts_differently_gives_way_to_one_that_still_works() {
    let mut case = Case::new();
    case.record_map.build = Some(build("pg:2", "pg@2"));
    case.pod(3).image = "pg:2".into();
    assert_eq!(last_good(&case.record_map, &case.trials()), case.record_map.build);
    case.misread(3, "pg:2", true);
    assert_eq!(last_good(&case.record_map, &case.trials()), Some(build("pg:1", "pg@1")));
    assert!(case.refused("pg:2").is_some());
}

#[test]
fn with_no_image_to_go_back_to_no_server_is_taken_down_and_the_next_image_needs_no_primary() {
    let mut case = Case::new();
    (1..=3).for_each(|ordinal| case.misread(ordinal, "pg:1", true));
    (1..=3).for_each(|ordinal| case.pod(ordinal).outdated = true);
    let Plan { actions, progressing } = plan(&case.view());
    assert_eq!((actions, progressing.reason.name()), (Vec::new(), "CollationChanged"));
    assert_eq!(case.refused("pg:1"), None);
    let allowed = DatabaseView { allow_collation_change: true, ..case.view() };
    assert_eq!(plan(&allowed).actions, [Action::DeletePod(3)]);

    (1..=3).for_each(|ordinal| case.pod(ordinal).ready = false);
    (*case.report(3), case.pod(3).image) = (Report::default(), "pg:2".into());
    assert_eq!(case.proven("pg:2"), Some(build("pg:2", "pg@2")));
}
