//! Which servers a TLS client trusts.

use std::sync::{Arc, LazyLock};

use mightyetl_core::{Error, RelativePath, Result};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

/// Trusts the system's authorities, and those in the file that the option of this name gives.
pub(crate) fn config(ca_file: Option<&RelativePath>, option: &str) -> Result<ClientConfig> {
    static SYSTEM: LazyLock<RootCertStore> = LazyLock::new(|| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        roots
    });
    let mut roots = SYSTEM.clone();
    if let Some(path) = ca_file {
        let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let why = match read.map(|certificates| roots.add_parsable_certificates(certificates)) {
            Ok((0, _)) => Some("it holds no certificate".into()),
            Ok(_) => None,
            Err(error) => Some(error.to_string()),
        };
        if let Some(why) = why {
            return Err(
                Error::config(format!("cannot use `{option}` {path}: {why}")).with_remedy("name a readable PEM file")
            );
        }
    }
    // Named outright: rustls would otherwise panic in a program that has installed no provider.
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds without aws-lc")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    Ok(builder.map_err(Error::fatal)?.with_root_certificates(roots).with_no_client_auth())
}
