//! The small objects that seldom change, as their watches have sent them, and compressed.
//!
//! It never answers with an older version than the operator's own last write, nor while a watch
//! is broken. It may still have what was just deleted.

use std::collections::HashMap;

use kube::api::ObjectMeta;
use parking_lot::Mutex;

/// A namespace and a name.
type Key = (String, String);

/// By kind, and by the namespace that is watched, which is empty for all.
#[derive(Default)]
pub struct Cache(Mutex<HashMap<Key, Shelf>>);

#[derive(Default)]
struct Shelf {
    objects: HashMap<Key, Box<[u8]>>,
    /// The resource versions of writes that the watch has yet to bring.
    awaited: HashMap<Key, u64>,
    /// The objects whose status is being written, with the version that it replaces.
    quiet: HashMap<Key, u64>,
    newest: u64,
    is_watched: bool,
    /// What it lacks does not exist.
    is_complete: bool,
}

fn key(first: &str, second: &str) -> Key {
    (first.into(), second.into())
}

fn key_of(metadata: &ObjectMeta) -> Key {
    (metadata.namespace.clone().unwrap_or_default(), metadata.name.clone().unwrap_or_default())
}

fn version(metadata: &ObjectMeta) -> Option<u64> {
    metadata.resource_version.as_ref()?.parse().ok()
}

impl Cache {
    fn on_shelf<T>(
        &self,
        kind: &str,
        namespace: &str,
        work: impl FnOnce(&mut Shelf) -> T,
    ) -> Option<T> {
        let mut shelves = self.0.lock();
        let scope =
            [namespace, ""].into_iter().find(|scope| shelves.contains_key(&key(kind, scope)))?;
        shelves.get_mut(&key(kind, scope)).map(work)
    }

    /// The object's JSON, or that there is none. The outer `None` is for when only the API server can tell.
    pub(super) fn recall(
        &self,
        kind: &str,
        namespace: &str,
        name: &str,
    ) -> Option<Option<Vec<u8>>> {
        let key = key(namespace, name);
        self.on_shelf(kind, namespace, |shelf| match shelf.objects.get(&key) {
            _ if !shelf.is_watched || shelf.awaited.contains_key(&key) => None,
            Some(packed) => zstd::decode_all(&packed[..]).ok().map(Some),
            None => shelf.is_complete.then_some(None),
        })?
    }

    /// A watch begins with a list.
    pub fn begin(&self, kind: &str, scope: &str) {
        self.0.lock().insert(key(kind, scope), Shelf::default());
    }

    /// The list has ended, and was of every object of its kind.
    pub fn complete(&self, kind: &str, scope: &str) {
        self.on_shelf(kind, scope, |shelf| (shelf.is_complete, shelf.is_watched) = (true, true));
    }

    pub fn interrupt(&self, kind: &str, scope: &str) {
        self.on_shelf(kind, scope, |shelf| shelf.is_watched = false);
    }

    /// Takes in what a watch has sent: with no `json`, an object that is gone or not worth keeping.
    /// Returns whether the change is only the operator's own write of its status.
    pub fn note(&self, kind: &str, metadata: &ObjectMeta, json: Option<&[u8]>) -> bool {
        let (key, version) = (key_of(metadata), version(metadata));
        let packed = json.and_then(|json| zstd::bulk::compress(json, 1).ok());
        let note = |shelf: &mut Shelf| {
            (shelf.is_watched, shelf.newest) =
                (version.is_some(), shelf.newest.max(version.unwrap_or(0)));
            shelf.awaited.retain(|_, awaited| *awaited > shelf.newest);
            match packed {
                // A copy, since the buffer is as large as the JSON.
                Some(packed) => shelf.objects.insert(key.clone(), packed[..].into()),
                None => shelf.objects.remove(&key),
            };
            let is_next = shelf.quiet.get(&key).is_some_and(|replaced| version > Some(*replaced));
            is_next && shelf.quiet.remove(&key).is_some() && json.is_some()
        };
        self.on_shelf(kind, metadata.namespace.as_deref().unwrap_or_default(), note)
            .unwrap_or(false)
    }

    pub(super) fn written(&self, kind: &str, metadata: &ObjectMeta) {
        let (key, version) = (key_of(metadata), version(metadata));
        self.on_shelf(kind, &key.0.clone(), |shelf| {
            shelf.awaited.extend(
                version.filter(|version| *version > shelf.newest).map(|version| (key, version)),
            );
        });
    }

    /// The next change of this object is the status that is about to be written, if that write succeeds.
    pub(super) fn expect_status(&self, kind: &str, read: &ObjectMeta) {
        let key = key_of(read);
        self.on_shelf(kind, &key.0.clone(), |shelf| {
            shelf.quiet.extend(version(read).map(|version| (key, version)))
        });
    }

    /// For a write that changed nothing. Returns whether another's change was taken for it.
    pub(super) fn retract_status(&self, kind: &str, read: &ObjectMeta) -> bool {
        let key = key_of(read);
        self.on_shelf(kind, &key.0, |shelf| shelf.quiet.remove(&key).is_none()).unwrap_or(false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn object(name: &str, version: u64) -> ObjectMeta {
        let (name, namespace, resource_version) =
            (Some(name.into()), Some("shop".into()), Some(version.to_string()));
        ObjectMeta { name, namespace, resource_version, ..ObjectMeta::default() }
    }

    #[test]
    fn it_answers_only_with_what_is_at_least_as_new_as_its_own_writes() {
        let cache = Cache::default();
        let recalled = |name| cache.recall("Secret", "shop", name);
        cache.begin("Secret", "");
        cache.note("Secret", &object("a", 5), Some(b"old"));
        assert_eq!((recalled("a"), recalled("b")), (Some(Some(b"old".into())), None));
        cache.complete("Secret", "");
        assert_eq!(recalled("b"), Some(None));

        cache.written("Secret", &object("a", 8));
        cache.written("Secret", &object("b", 9));
        cache.note("Secret", &object("a", 7), Some(b"between"));
        assert_eq!((recalled("a"), recalled("b")), (None, None));
        cache.note("Secret", &object("a", 8), Some(b"new"));
        assert_eq!((recalled("a"), recalled("b")), (Some(Some(b"new".into())), None));
        cache.interrupt("Secret", "");
        assert_eq!(recalled("a"), None);
    }

    #[test]
    fn only_the_change_that_follows_the_version_read_counts_as_the_status() {
        let cache = Cache::default();
        let is_quiet = |version| cache.note("Postgres", &object("db", version), Some(b""));
        cache.begin("Postgres", "shop");
        cache.expect_status("Postgres", &object("db", 5));
        assert_eq!([5, 6, 7].map(is_quiet), [false, true, false]);
        assert!(cache.retract_status("Postgres", &object("db", 5)));
    }
}
