//! A store in memory that lists too little, fails, or forbids deleting.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use holdfast_api::backup::restore::Address;
use holdfast_api::database::Kind;
use holdfast_repo::Folder;
use holdfast_repo::store::{Store, Visitor};

pub type Objects = BTreeMap<String, Bytes>;
/// Is given a name's place in a listing, and the name.
pub type Filter = Box<dyn Fn(usize, &str) -> bool + Send + Sync>;

pub struct Unreliable {
    pub objects: Mutex<Objects>,
    pub lists: Filter,
    /// It fails from this call on.
    pub fails_at: usize,
    pub deletes: bool,
    pub calls: AtomicUsize,
}

impl Unreliable {
    pub fn sound(objects: Objects) -> Self {
        let (objects, lists) = (objects.into(), Box::new(|_, _: &str| true));
        Unreliable { objects, lists, fails_at: usize::MAX, deletes: true, calls: 0.into() }
    }

    pub fn holding(objects: Objects) -> Arc<Self> {
        Arc::new(Self::sound(objects))
    }

    fn call<T>(&self, work: impl FnOnce(&mut Objects) -> T) -> Result<T> {
        ensure!(self.calls.fetch_add(1, Ordering::Relaxed) < self.fails_at, "the store is down");
        Ok(work(&mut self.objects.lock().unwrap()))
    }

    pub fn objects(&self) -> Objects {
        self.objects.lock().unwrap().clone()
    }

    fn listing(
        &self,
        folder: &str,
        shown: impl Fn(&str) -> Option<&str>,
    ) -> Result<Vec<(String, u64)>> {
        let prefix = format!("{}/", folder.trim_end_matches('/'));
        let entry = |(path, content): (&String, &Bytes)| {
            Some((shown(path.strip_prefix(&prefix)?)?.to_owned(), content.len() as u64))
        };
        let mut entries: Vec<_> = self.call(|all| all.iter().filter_map(entry).collect())?;
        entries.dedup_by(|next, last| next.0 == last.0);
        let listed =
            entries.into_iter().enumerate().filter(|(at, (name, _))| (self.lists)(*at, name));
        Ok(listed.map(|(_, entry)| entry).collect())
    }
}

#[async_trait]
impl Store for Unreliable {
    async fn put(&self, path: &str, content: Bytes) -> Result<()> {
        self.call(|all| all.insert(path.into(), content)).map(drop)
    }

    async fn get(&self, path: &str, _: u64) -> Result<Option<Bytes>> {
        self.call(|all| all.get(path).cloned())
    }

    async fn delete(&self, path: &str) -> Result<()> {
        self.call(|all| self.deletes.then(|| all.remove(path)))?;
        ensure!(self.deletes, "access denied");
        Ok(())
    }

    async fn list(&self, folder: &str, visit: Visitor<'_>) -> Result<()> {
        self.list_after(folder, "", visit).await
    }

    async fn list_after(&self, folder: &str, after: &str, visit: Visitor<'_>) -> Result<()> {
        let entries = self.listing(folder, |name| (name > after).then_some(name))?;
        entries.iter().for_each(|(name, size)| visit(name, *size));
        Ok(())
    }

    async fn folders(&self, folder: &str) -> Result<Vec<String>> {
        let entries = self.listing(folder, |name| Some(name.split_once('/')?.0))?;
        Ok(entries.into_iter().map(|(name, _)| name).collect())
    }
}

pub fn folder(lineage: &str) -> Folder {
    Folder {
        database: Address { namespace: "ns".into(), kind: Kind::Postgres, name: "db".into() },
        lineage: lineage.into(),
    }
}
