//! Reading PEM certificates. Of a chain, the first counts.

use anyhow::{Context, Result};
use jiff::Timestamp;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

fn read<T>(der: &CertificateDer, look: impl FnOnce(&X509Certificate) -> T) -> Result<T> {
    Ok(look(&X509Certificate::from_der(der).ok().context("the certificate is damaged")?.1))
}

fn first(pem: &str) -> Result<CertificateDer<'static>> {
    CertificateDer::from_pem_slice(pem.as_bytes()).context("it is not a PEM certificate")
}

fn all(bundle: &str) -> impl Iterator<Item = CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(bundle.as_bytes()).map_while(Result::ok)
}

fn end_of(parsed: &X509Certificate) -> Timestamp {
    Timestamp::from_second(parsed.validity().not_after.timestamp()).unwrap_or(Timestamp::MAX)
}

pub fn expiry(pem: &str) -> Result<Timestamp> {
    read(&first(pem)?, end_of)
}

/// The first end on the way from a certificate up to its root. cert-manager lets one outlast its signer.
pub fn chain_end(chain: &str, authorities: &str) -> Option<Timestamp> {
    let ders = Vec::from_iter(all(chain).chain(all(authorities)));
    let parsed = Vec::from_iter(ders.iter().flat_map(|der| X509Certificate::from_der(der)));
    let known = parsed.iter().map(|(_, one)| one);
    let way = std::iter::successors(known.clone().next(), |signed| {
        let signers =
            known.clone().filter(|one| signed.verify_signature(Some(one.public_key())).is_ok());
        signers.max_by_key(|one| end_of(one))
    });
    // A root is its own signer.
    way.take(parsed.len()).map(end_of).min()
}

pub fn common_name(pem: &str) -> Result<String> {
    let name = read(&first(pem)?, |parsed| {
        Some(parsed.subject().iter_common_name().next()?.as_str().ok()?.to_owned())
    });
    name?.context("the certificate has no common name")
}

pub fn names_all(pem: &str, hosts: &[String]) -> bool {
    let names_all = |parsed: &X509Certificate| {
        let extension = parsed.subject_alternative_name().ok().flatten();
        let names = extension.map_or(&[][..], |extension| &extension.value.general_names);
        hosts.iter().all(|host| names.contains(&GeneralName::DNSName(host)))
    };
    first(pem).and_then(|der| read(&der, names_all)).unwrap_or(false)
}

/// Whether any of the `authorities` has signed it itself.
pub fn is_signed_by(pem: &str, authorities: &str) -> bool {
    let by_any = |signed: &X509Certificate| {
        let signs = |one: &X509Certificate| signed.verify_signature(Some(one.public_key())).is_ok();
        all(authorities).any(|authority| read(&authority, signs).unwrap_or(false))
    };
    first(pem).and_then(|der| read(&der, by_any)).unwrap_or(false)
}

/// Whether any of its certificates has signed itself.
pub fn has_root(bundle: &str) -> bool {
    all(bundle).any(|der| read(&der, |one| one.subject() == one.issuer()).unwrap_or(false))
}

/// Whether `bundle` has every certificate of `part`.
pub fn includes(bundle: &str, part: &str) -> bool {
    all(part).all(|wanted| all(bundle).any(|one| one == wanted))
}

/// One bundle of both.
pub fn join(bundle: &str, more: &str) -> String {
    match bundle.trim_end() {
        _ if includes(bundle, more) => bundle.into(),
        "" => more.into(),
        start => format!("{start}\n{more}"),
    }
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;

    use super::*;
    use crate::Authority;

    #[test]
    fn a_certificate_tells_its_end_and_its_authority() {
        let lifetime = SignedDuration::from_hours(5);
        let [old, new] = [(); 2].map(|()| Authority { lifetime, ..Authority::generate().unwrap() });
        let issued = new.issue(&["a.test".into()]).unwrap();
        let left = expiry(&issued.certificate).unwrap().duration_since(Timestamp::now());
        assert_eq!(left.as_hours(), 4);

        let both = join(old.certificate.trim(), &new.certificate);
        assert!(includes(&both, &new.certificate) && !includes(&new.certificate, &both));
        assert_eq!(join(&both, &old.certificate), both);
        let signs = [&old.certificate, &both].map(|one| is_signed_by(&issued.certificate, one));
        assert_eq!(signs, [false, true]);
        assert_eq!([&both, &issued.certificate].map(|pem| has_root(pem)), [true, false]);
        assert!(issued.check_serves("a.test").is_ok() && issued.check_serves("b.test").is_err());
        assert!(Authority { key: old.key, ..new }.issue(&[]).is_err());
        let outlasting = Authority {
            lifetime: SignedDuration::from_hours(99_999),
            ..Authority::generate().unwrap()
        };
        let issued = outlasting.issue(&[]).unwrap();
        assert_eq!(
            chain_end(&issued.certificate, &issued.authority),
            expiry(&issued.authority).ok()
        );
        assert!(expiry("nonsense").is_err() && !is_signed_by("nonsense", &both));
    }
}
