//! SCRAM verifiers. They are made here, so that a password reaches neither the server's log nor its memory.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::{digest, hmac, pbkdf2};

/// A user can store a verifier that would take the agent hours to check.
const MOST_ROUNDS: u32 = 100_000;

pub fn new(password: &str) -> String {
    postgres_protocol::password::scram_sha_256(password.as_bytes())
}

/// Each has a salt of its own, so they cannot be compared as text.
pub fn is_of(verifier: &str, password: &str) -> bool {
    let check = || {
        let (rounds, rest) = verifier.strip_prefix("SCRAM-SHA-256$")?.split_once(':')?;
        let (salt, keys) = rest.split_once('$')?;
        let (stored, _) = keys.split_once(':')?;
        let rounds = rounds.parse::<u32>().ok().filter(|rounds| *rounds <= MOST_ROUNDS)?;
        let password = stringprep::saslprep(password).unwrap_or(password.into());
        let (salt, mut salted) = (STANDARD.decode(salt).ok()?, [0; 32]);
        pbkdf2::derive(
            pbkdf2::PBKDF2_HMAC_SHA256,
            rounds.try_into().ok()?,
            &salt,
            password.as_bytes(),
            &mut salted,
        );
        let client = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &salted), b"Client Key");
        Some(STANDARD.encode(digest::digest(&digest::SHA256, client.as_ref())) == stored)
    };
    check() == Some(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verifier_is_of_its_own_password_only() {
        for password in ["plain", "it's \"$\\\" é\u{a0}Ⅸ", "\u{7}"] {
            assert!(is_of(&new(password), password) && !is_of(&new(password), "other"));
        }
        assert!(!is_of("md5abc", "x") && !is_of("SCRAM-SHA-256$0:AA==$a:b", "x"));
    }
}
