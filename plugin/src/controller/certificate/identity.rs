//! A certificate and its key.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use time::OffsetDateTime;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};

const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";
/// A client's clock may be behind ours.
const BACKDATE: Duration = Duration::from_secs(3600);

/// Both in PEM, and empty where the Secret has none.
#[derive(PartialEq, Eq)]
pub struct Identity {
    pub certificate: Vec<u8>,
    key: Vec<u8>,
}

/// Who may connect.
pub enum Clients {
    Anyone,
    /// Those who prove that they hold this identity too.
    Holders,
}

impl Identity {
    pub fn of(secret: &Secret) -> Self {
        let file = |name| secret.data.as_ref().and_then(|data| data.get(name)).cloned().unwrap_or_default().0;
        Self { certificate: file(CERTIFICATE), key: file(KEY) }
    }

    pub fn store(&self, secret: &mut Secret) {
        let files = [(CERTIFICATE, &self.certificate), (KEY, &self.key)];
        secret.data = Some(files.map(|(name, pem)| (name.into(), ByteString(pem.clone()))).into());
    }

    pub fn issue(host: String, now: OffsetDateTime, lifetime: Duration) -> anyhow::Result<Self> {
        let mut parameters = rcgen::CertificateParams::new([host])?;
        parameters.not_before = now - BACKDATE;
        parameters.not_after = now.checked_add(lifetime.try_into()?).context("the lifetime is too long")?;
        let key = rcgen::KeyPair::generate()?;
        Ok(Self { certificate: parameters.self_signed(&key)?.pem().into(), key: key.serialize_pem().into() })
    }

    /// Whether to make a new one. What cannot be read was put there by someone, and is not overwritten.
    pub fn is_due(&self, now: OffsetDateTime, lifetime: Duration) -> bool {
        self.certificate.is_empty() || self.expiry().is_ok_and(|expiry| expiry - now < lifetime / 3)
    }

    pub fn expiry(&self) -> anyhow::Result<OffsetDateTime> {
        let certificate = CertificateDer::from_pem_slice(&self.certificate)?;
        let (_, parsed) = x509_parser::parse_x509_certificate(&certificate)?;
        Ok(parsed.validity().not_after.to_datetime())
    }

    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but calls stay inside the cluster")]
    pub fn acceptor(&self, clients: Clients) -> anyhow::Result<TlsAcceptor> {
        let chain: Vec<_> = CertificateDer::pem_slice_iter(&self.certificate).collect::<Result<_, _>>()?;
        let provider = Arc::new(ring::default_provider());
        let verifier = match clients {
            Clients::Anyone => WebPkiClientVerifier::no_client_auth(),
            Clients::Holders => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(chain.first().cloned());
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build()?
            }
        };
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, PrivateKeyDer::from_pem_slice(&self.key)?)?;
        Ok(Arc::new(config).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Duration = Duration::from_secs(24 * 3600);

    fn issued(lifetime: Duration) -> (OffsetDateTime, Identity) {
        let now = OffsetDateTime::from_unix_timestamp(1_800_000_000).unwrap();
        (now, Identity::issue("gpuslice.example.svc".into(), now, lifetime).unwrap())
    }

    #[test]
    fn the_expiry_is_read_in_the_encodings_of_before_and_after_2050() {
        for lifetime in [DAY, DAY * 365 * 40] {
            let (now, identity) = issued(lifetime);
            assert_eq!(identity.expiry().unwrap(), now + lifetime);
        }
    }

    #[test]
    fn a_certificate_is_due_with_a_third_of_its_life_left() {
        let (now, identity) = issued(DAY * 90);
        let due = [0, 59, 61, 100].map(|days| identity.is_due(now + DAY * days, DAY * 90));
        assert_eq!(due, [false, false, true, true]);
    }

    #[test]
    fn an_empty_secret_is_due_and_a_garbled_one_is_left_for_its_owner() {
        let now = OffsetDateTime::UNIX_EPOCH;
        assert!(Identity::of(&Secret::default()).is_due(now, DAY));
        let garbled = Identity { certificate: b"junk".into(), key: Vec::new() };
        assert!(!garbled.is_due(now, DAY) && garbled.acceptor(Clients::Anyone).is_err());
    }
}
