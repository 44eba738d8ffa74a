//! Keeping secrets out of a report: those that a field is known to hold, and any value of a Secret.

use k8s_openapi::api::core::v1::Secret;
use serde_json::Value;

const REDACTED: &str = "[redacted]";
const TELLING_WORDS: [&str; 6] = ["password", "passwd", "pwd", "token", "conninfo", "passphrase"];
/// Any other annotation may hold a tool's settings, or its copy of the whole manifest.
const OPEN_ANNOTATIONS: [&str; 3] = ["holdfast.dev/", "pv.kubernetes.io/", "volume.kubernetes.io/"];
/// Keys of the Secrets that Holdfast writes, whose values a report is about.
const OPEN_KEYS: [&str; 7] =
    ["type", "host", "port", "username", "database", "endpoints", "ca.crt"];
/// A shorter value would be found in any text.
const SHORTEST: usize = 6;

pub fn clean(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(clean),
        Value::Object(fields) => {
            fields.remove("managedFields");
            let annotations = fields.get_mut("annotations").and_then(Value::as_object_mut);
            for (name, value) in annotations.into_iter().flatten() {
                if !OPEN_ANNOTATIONS.iter().any(|prefix| name.starts_with(prefix)) {
                    *value = REDACTED.into();
                }
            }
            let program = fields.get("command").and_then(|command| command[0].as_str());
            let is_users_container = fields.contains_key("image")
                && !program.is_some_and(|path| path.ends_with("/holdfast"));
            for (name, value) in fields {
                let name = name.to_ascii_lowercase();
                let is_telling =
                    value.is_string() && TELLING_WORDS.iter().any(|word| name.contains(word));
                // `value` is that of a variable or a probe's header, and `exec` a probe's command.
                if is_telling
                    || ["value", "exec"].contains(&&*name)
                    || is_users_container && ["args", "command", "lifecycle"].contains(&&*name)
                {
                    *value = REDACTED.into();
                }
                clean(value);
            }
        }
        // The record and the config are JSON within JSON.
        Value::String(text) if text.starts_with('{') => {
            if let Ok(inner) = serde_json::from_str(text) {
                *value = inner;
                clean(value);
            }
        }
        _ => {}
    }
}

#[derive(Default)]
pub struct Secrets(Vec<String>);

impl Secrets {
    pub fn of(secrets: &[Secret]) -> Self {
        let entries = secrets.iter().flat_map(|secret| secret.data.iter().flatten());
        let closed = entries.filter(|(key, _)| !OPEN_KEYS.contains(&key.as_str()));
        let lines = closed
            .flat_map(|(_, value)| str::from_utf8(&value.0))
            .flat_map(str::lines)
            .map(str::trim);
        let spellings = lines.filter(|line| line.len() >= SHORTEST).flat_map(|line| {
            let quoted = Value::from(line).to_string();
            [line.to_owned(), quoted[1..quoted.len() - 1].to_owned()]
        });
        let mut all: Vec<_> = spellings.collect();
        // One may be part of another.
        all.sort_unstable_by(|one, other| (other.len(), other).cmp(&(one.len(), one)));
        all.dedup();
        Secrets(all)
    }

    pub fn remove_from(&self, text: &str) -> String {
        self.0.iter().fold(text.into(), |text, secret| text.replace(secret, REDACTED))
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::ByteString;
    use serde_json::json;

    use super::*;

    #[test]
    fn fields_that_can_hold_a_secret_are_emptied_and_the_rest_stays() {
        let mut object = json!({
            "metadata": {"annotations": {"tool.test/applied": "hush", "holdfast.dev/size": "3Gi"}},
            "containers": [
                {"image": "side", "args": ["hush"], "env": [{"name": "KEY", "value": "hush"}]},
                {"image": "side", "command": ["sh", "-c", "hush /holdfast"], "livenessProbe": {"exec": {"command": ["hush"]}}},
                {"image": "pg", "command": ["/holdfast-bin/holdfast"], "args": ["--ordinal=1"]},
            ],
            "data": {"config": r#"{"parameters":{"report_Password":"hush","bind_root_pwd":"hush","work_mem":"4MB"}}"#},
            "passwordSecret": {"name": "mine"},
        });
        clean(&mut object);
        let text = object.to_string();
        assert!(!text.contains("hush"), "{text}");
        assert!(
            ["KEY", "--ordinal=1", "4MB", "mine", "3Gi"].iter().all(|kept| text.contains(kept)),
            "{text}"
        );
    }

    #[test]
    fn a_secrets_value_is_removed_wherever_it_is_quoted() {
        let data = [("password", "a\"b\\cdef\n"), ("host", "db-rw.shop.svc")];
        let data = data.map(|(key, value)| (key.to_owned(), ByteString(value.into())));
        let secrets = Secrets::of(&[Secret { data: Some(data.into()), ..Secret::default() }]);
        let text = r#"a"b\cdef and "a\"b\\cdef" at db-rw.shop.svc"#;
        assert_eq!(secrets.remove_from(text), r#"[redacted] and "[redacted]" at db-rw.shop.svc"#);
    }
}
