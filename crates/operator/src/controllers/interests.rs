//! The objects that a resource depends on, and that carry no label to say so.

use std::collections::{HashMap, HashSet};

use super::Subject;
use super::queue::Key;

/// A kind and a name, in the namespace of whoever is interested.
pub type Topic = (&'static str, String);

/// In place of a name.
pub const ANY: &str = "";

#[derive(Default)]
pub struct Interests {
    of: HashMap<(Subject, Key), Vec<Topic>>,
    /// By namespace, kind and name.
    in_: HashMap<[String; 3], HashSet<(Subject, String)>>,
}

impl Interests {
    pub fn set(&mut self, subject: Subject, key: Key, topics: Vec<Topic>) {
        let (namespace, who) = (key.0.clone(), (subject, key.1.clone()));
        let full = |(kind, name): &Topic| [namespace.clone(), (*kind).into(), name.clone()];
        for topic in self.of.remove(&(subject, key.clone())).iter().flatten().map(full) {
            if let Some(interested) = self.in_.get_mut(&topic) {
                interested.remove(&who);
                if interested.is_empty() {
                    self.in_.remove(&topic);
                }
            }
        }
        for topic in topics.iter().map(full) {
            self.in_.entry(topic).or_default().insert(who.clone());
        }
        if !topics.is_empty() {
            self.of.insert((subject, key), topics);
        }
    }

    /// Who is interested, by kind and name.
    pub fn in_topic(&self, namespace: &str, kind: &str, name: &str) -> Vec<(Subject, String)> {
        self.in_
            .get(&[namespace, kind, name].map(str::to_owned))
            .into_iter()
            .flatten()
            .cloned()
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interest_holds_in_its_namespace_until_it_is_replaced() {
        let (mut interests, key) = (Interests::default(), ("shop".to_owned(), "main".to_owned()));
        interests.set(Subject::Repository, key.clone(), vec![("Secret", "aws".into())]);
        assert_eq!(
            interests.in_topic("shop", "Secret", "aws"),
            [(Subject::Repository, "main".into())]
        );
        assert_eq!(interests.in_topic("other", "Secret", "aws"), []);
        interests.set(Subject::Repository, key, Vec::new());
        assert!(interests.of.is_empty() && interests.in_.is_empty());
    }
}
