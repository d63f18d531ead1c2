//! The webhooks' certificate. The controller makes it, not the chart, so the chart renders the same
//! every time.
//!
//! The Secret is the one source: whichever replica finds it empty fills it, and every replica serves
//! what it holds and publishes that to the API server. The certificate is self-signed and names only
//! our Service, so nothing but our own webhook configurations trusts it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams};
use kube::{Api, Client};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::complaint::Complaint;

const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";
const CONFIGURATIONS: [&str; 2] = ["MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"];
/// How soon a Secret or a configuration that was replaced, as by a forced upgrade, is mended.
const PERIOD: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(30);

/// Waits until the API server trusts a certificate, then keeps it so. The result follows the Secret.
pub async fn maintain(client: Client, name: String) -> watch::Receiver<TlsAcceptor> {
    let (sender, receiver) = watch::channel(reconcile_until_done(&client, &name).await);
    tokio::spawn(async move {
        loop {
            sleep(PERIOD).await;
            sender.send_replace(reconcile_until_done(&client, &name).await);
        }
    });
    receiver
}

async fn reconcile_until_done(client: &Client, name: &str) -> TlsAcceptor {
    let mut complaint = Complaint::default();
    loop {
        match timeout(TIMEOUT, reconcile(client, name))
            .await
            .context("the API server did not answer")
            .flatten()
        {
            Ok(acceptor) => return acceptor,
            Err(error) => complaint.raise(format!("the certificate is not in place: {error:#}")),
        }
        sleep(RETRY).await;
    }
}

async fn reconcile(client: &Client, name: &str) -> anyhow::Result<TlsAcceptor> {
    let secrets = Api::<Secret>::default_namespaced(client.clone());
    let mut secret = secrets.get(name).await.with_context(|| format!("cannot read the Secret {name}"))?;
    if secret.data.as_ref().is_none_or(|data| !data.contains_key(CERTIFICATE)) {
        let made =
            rcgen::generate_simple_self_signed([format!("{name}.{}.svc", client.default_namespace())])?;
        let files = [(CERTIFICATE, made.cert.pem()), (KEY, made.signing_key.serialize_pem())];
        secret.data = Some(files.map(|(file, pem)| (file.into(), ByteString(pem.into()))).into());
        // The resource version makes this fail if another replica was first.
        let stored = secrets.replace(name, &PostParams::default(), &secret).await;
        secret = stored.with_context(|| format!("cannot fill the Secret {name}"))?;
        tracing::info!("made a certificate");
    }
    let file = |file| secret.data.as_ref().and_then(|data| data.get(file)).cloned().unwrap_or_default();
    let acceptor = acceptor(&file(CERTIFICATE).0, &file(KEY).0).with_context(|| {
        format!("the Secret {name} is unusable; remove its data to have a certificate made")
    })?;
    for kind in CONFIGURATIONS {
        let published = publish(client, kind, name, &json!(file(CERTIFICATE))).await;
        published.with_context(|| format!("cannot update the {kind} {name}"))?;
    }
    Ok(acceptor)
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but reviews stay inside the cluster")]
fn acceptor(certificate: &[u8], key: &[u8]) -> anyhow::Result<TlsAcceptor> {
    let chain = CertificateDer::pem_slice_iter(certificate).collect::<Result<_, _>>()?;
    let config = ServerConfig::builder_with_provider(Arc::new(ring::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_slice(key)?)?;
    Ok(Arc::new(config).into())
}

async fn publish(client: &Client, kind: &str, name: &str, bundle: &Value) -> kube::Result<()> {
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("admissionregistration.k8s.io", "v1", kind));
    let api = Api::<DynamicObject>::all_with(client.clone(), &resource);
    let configuration = api.get(name).await?;
    let stale: Vec<Value> = (configuration.data["webhooks"].as_array().into_iter().flatten())
        .filter(|webhook| webhook["clientConfig"]["caBundle"] != *bundle)
        .map(|webhook| json!({"name": webhook["name"], "clientConfig": {"caBundle": bundle}}))
        .collect();
    if !stale.is_empty() {
        api.patch(name, &PatchParams::default(), &Patch::Strategic(json!({"webhooks": stale}))).await?;
        tracing::info!("published the certificate in the {kind}");
    }
    Ok(())
}
