//! The certificate authority of one database or one repository.

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};

use crate::{INTERNAL_NAME, Identity, certificate};

const DAY: SignedDuration = SignedDuration::from_hours(24);
const DECADE: SignedDuration = SignedDuration::from_hours(3653 * 24);
const NAME: &str = "Holdfast CA";

pub struct Authority {
    /// Both are PEM.
    pub certificate: String,
    pub key: String,
    /// Of the certificates that it issues.
    pub lifetime: SignedDuration,
}

impl Authority {
    pub fn generate() -> Result<Self> {
        // Some clients try only the first authority of a name.
        let name = format!("{NAME} {}", Timestamp::now().as_microsecond());
        let (key, mut parameters) = (KeyPair::generate()?, parameters(&name, Vec::new(), DECADE)?);
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let certificate = parameters.self_signed(&key)?.pem();
        Ok(Authority { certificate, key: key.serialize_pem(), lifetime: DECADE })
    }

    /// Whether Holdfast made it, and so may replace it.
    pub fn is_generated(&self) -> bool {
        certificate::common_name(&self.certificate).is_ok_and(|name| name.starts_with(NAME))
    }

    /// A certificate that serves as `hosts`, and that Holdfast's processes know each other by.
    pub fn issue(&self, hosts: &[String]) -> Result<Identity> {
        self.issue_as(INTERNAL_NAME, hosts)
    }

    /// The same, for a server that takes the certificate's common name for that of a `user`.
    pub fn issue_as(&self, user: &str, hosts: &[String]) -> Result<Identity> {
        self.issue_only_for(user, &[hosts, &[INTERNAL_NAME.to_owned()]].concat())
    }

    /// A certificate of `user` that serves as `hosts`, and cannot stand for one of Holdfast's processes.
    pub fn issue_only_for(&self, user: &str, hosts: &[String]) -> Result<Identity> {
        let uses = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        self.sign(parameters(user, hosts.into(), self.lifetime)?, uses)
    }

    /// A certificate with which `user` signs in, and that can stand for no server.
    pub fn issue_to(&self, user: &str) -> Result<Identity> {
        self.sign(
            parameters(user, Vec::new(), self.lifetime)?,
            vec![ExtendedKeyUsagePurpose::ClientAuth],
        )
    }

    fn sign(
        &self,
        mut parameters: CertificateParams,
        uses: Vec<ExtendedKeyUsagePurpose>,
    ) -> Result<Identity> {
        parameters.is_ca = IsCa::ExplicitNoCa;
        parameters.use_authority_key_identifier_extension = true;
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = uses;

        let signing_key =
            KeyPair::from_pem(&self.key).context("the authority's key is not a PEM private key")?;
        let key = KeyPair::generate()?;
        let issuer = Issuer::from_ca_cert_pem(&self.certificate, signing_key)
            .context("the authority is not a PEM certificate")?;
        let certificate = parameters.signed_by(&key, &issuer)?.pem();
        ensure!(
            certificate::is_signed_by(&certificate, &self.certificate),
            "the authority's key is not that of its certificate"
        );
        Ok(Identity { authority: self.certificate.clone(), certificate, key: key.serialize_pem() })
    }
}

fn parameters(
    common_name: &str,
    hosts: Vec<String>,
    lifetime: SignedDuration,
) -> Result<CertificateParams> {
    let mut parameters = CertificateParams::new(hosts)?;
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    // Starting yesterday allows for nodes whose clocks are behind.
    let (now, epoch) = (Timestamp::now(), rcgen::date_time_ymd(1970, 1, 1));
    [parameters.not_before, parameters.not_after] = [now - DAY, now + lifetime]
        .map(|time| epoch + std::time::Duration::from_secs(time.as_second().unsigned_abs()));
    Ok(parameters)
}
