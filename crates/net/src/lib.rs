//! Certificates, mutual TLS between Holdfast's processes, and the page of metrics that each serves.

mod authority;
pub mod certificate;
mod keyring;
mod loopback;
pub mod metrics;
mod mutual;
pub mod web;

pub use authority::Authority;
pub use keyring::Keyring;
pub use mutual::{INTERNAL_NAME, Identity, listen, serve_changing, serve_openly};

/// Chooses the process's one crypto provider. Call it before any TLS client or server is made.
pub fn install_crypto() {
    // An error means that it is installed already.
    let _ = provider().install_default();
}

#[expect(deprecated, reason = "it lacks post-quantum key exchange, but is the one that kube links")]
fn provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}
