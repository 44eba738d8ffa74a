//! Taking a manifest apart field by field. Whatever is not taken is reported when its reader is dropped.

use std::collections::BTreeMap;

use holdfast_api::quantity;
use holdfast_api::scalar::Scalar;
use holdfast_plan::schedule::Timetable;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::finding::{Findings, Weight};

pub struct Fields<'a> {
    path: String,
    entries: Map<String, Value>,
    findings: &'a Findings,
    /// Of a field that nobody takes.
    unknown: Weight,
}

/// Go writes such values for fields that were never set.
pub fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(is_blank),
        _ => false,
    }
}

impl<'a> Fields<'a> {
    pub fn new(object: &Value, findings: &'a Findings) -> Self {
        let entries = object.as_object().cloned().unwrap_or_default();
        Fields { path: String::new(), entries, findings, unknown: Weight::LeftOut }
    }

    /// For a part that bears on data or access, where nothing may be left out.
    pub fn vital(mut self) -> Self {
        self.unknown = Weight::Refused;
        self
    }

    fn path_of(&self, name: &str) -> String {
        let parts = [&self.path, name].into_iter().filter(|part| !part.is_empty());
        Vec::from_iter(parts).join(".")
    }

    /// An empty `name` stands for this part as a whole.
    pub fn note(&self, weight: Weight, name: &str, message: impl Into<String>) {
        self.findings.add(weight, self.path_of(name), message);
    }

    pub fn refuse(&self, name: &str, message: impl Into<String>) {
        self.note(Weight::Refused, name, message);
    }

    /// Go's decoder takes a name in any case.
    fn key(&self, name: &str) -> Option<String> {
        let exact = self.entries.get_key_value(name).map(|(key, _)| key);
        exact.or_else(|| self.entries.keys().find(|key| key.eq_ignore_ascii_case(name))).cloned()
    }

    fn remove(&mut self, name: &str) -> Option<Value> {
        self.entries.remove(&self.key(name)?)
    }

    /// Also one that is an empty map.
    pub fn has(&self, name: &str) -> bool {
        self.key(name).is_some_and(|key| !self.entries[&key].is_null())
    }

    pub fn is_set(&self, name: &str) -> bool {
        self.key(name).is_some_and(|key| !is_blank(&self.entries[&key]))
    }

    pub fn is_blank(&self) -> bool {
        self.entries.values().all(is_blank)
    }

    pub fn skip(&mut self, name: &str) {
        self.remove(name);
    }

    /// Takes each of these that is set, and says the same of it.
    pub fn dismiss(&mut self, weight: Weight, names: &[&str], message: &str) {
        for name in names {
            if self.remove(name).is_some_and(|value| !is_blank(&value) && value != false) {
                self.note(weight, name, message);
            }
        }
    }

    fn decode<T: DeserializeOwned>(&mut self, name: &str, shape: &str) -> Option<T> {
        let value = self.remove(name).filter(|value| !value.is_null() && value != "")?;
        let decoded = serde_json::from_value(value).ok();
        if decoded.is_none() {
            self.refuse(name, format!("must be {shape}: correct it"));
        }
        decoded
    }

    pub fn text(&mut self, name: &str) -> Option<String> {
        self.decode::<Scalar>(name, "one word, number or text").map(|value| value.to_string())
    }

    /// `what` is what to set it to.
    pub fn required(&mut self, name: &str, what: &str) -> String {
        if !self.is_set(name) {
            self.skip(name);
            self.refuse(name, format!("is missing: set it to {what}"));
        }
        self.text(name).unwrap_or_default()
    }

    pub fn cron(&mut self, name: &str) -> Option<String> {
        let line = self.text(name)?;
        if let Err(why) = Timetable::parse(&line, None, jiff::Timestamp::UNIX_EPOCH) {
            self.refuse(name, why.trim_start_matches("spec.schedule: "));
        }
        Some(line)
    }

    pub fn number(&mut self, name: &str) -> Option<u32> {
        self.decode(name, "a whole number from 0 up, with no quotes")
    }

    pub fn flag(&mut self, name: &str) -> Option<bool> {
        self.decode(name, "true or false, with no quotes")
    }

    pub fn words(&mut self, name: &str) -> Vec<String> {
        let words: Option<Vec<Scalar>> = self.decode(name, "a list of texts");
        words.into_iter().flatten().map(|word| word.to_string()).collect()
    }

    pub fn texts(&mut self, name: &str) -> BTreeMap<String, String> {
        let texts: Option<BTreeMap<String, Scalar>> = self.decode(name, "a map of texts");
        texts.into_iter().flatten().map(|(key, text)| (key, text.to_string())).collect()
    }

    /// A part of Kubernetes' own, which goes through as it is.
    pub fn object(&mut self, name: &str) -> Option<Value> {
        self.decode(name, "a map").filter(|map: &Map<_, _>| !map.is_empty()).map(Value::Object)
    }

    pub fn objects(&mut self, name: &str) -> Vec<Value> {
        let list: Option<Vec<Map<_, _>>> = self.decode(name, "a list of maps");
        list.into_iter().flatten().map(Value::Object).collect()
    }

    fn part(&self, name: &str, object: Option<Value>) -> Self {
        let mut part = Fields::new(&object.unwrap_or_default(), self.findings);
        (part.path, part.unknown) = (self.path_of(name), self.unknown);
        part
    }

    pub fn within(&mut self, name: &str) -> Self {
        let object = self.object(name);
        self.part(name, object)
    }

    pub fn each(&mut self, name: &str) -> Vec<Self> {
        let numbered = self.objects(name).into_iter().enumerate();
        numbered.map(|(number, one)| self.part(&format!("{name}[{number}]"), Some(one))).collect()
    }

    /// Those that are left, for a map whose keys are the user's.
    pub fn names(&self) -> Vec<String> {
        self.entries.keys().cloned().collect()
    }

    /// Requests and limits.
    pub fn resources(&mut self) -> Option<Value> {
        let (mut given, mut resources) = (self.within("resources"), Value::Null);
        for side in ["requests", "limits"] {
            for (name, amount) in given.texts(side).into_iter().filter(|(_, one)| !one.is_empty()) {
                if quantity::thousandths(&amount).is_none() {
                    given.refuse(
                        &format!("{side}.{name}"),
                        "must be a quantity, such as 500m or 2Gi: correct it",
                    );
                }
                resources[side][name] = amount.into();
            }
        }
        Some(resources).filter(|resources| !resources.is_null())
    }
}

impl Drop for Fields<'_> {
    fn drop(&mut self) {
        for (name, _) in self.entries.iter().filter(|(_, value)| !is_blank(value)) {
            let why = "Holdfast does not know this field: correct its name, or remove it";
            self.note(self.unknown, name, why);
        }
    }
}
