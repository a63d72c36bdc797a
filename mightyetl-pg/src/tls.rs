//! TLS with libpq's rules for what is verified.

use std::path::Path;
use std::sync::Arc;

use mightyetl_core::{Error, Result};
use ring::digest;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use x509_cert::Certificate;
use x509_cert::der::oid::db::{rfc4519, rfc5280, rfc5912};
use x509_cert::der::{Decode, Encode};

use crate::error::from_io;
use crate::settings::{Roots, SslMode, TlsSettings};

/// Reads the certificates, anew for each connection so that renewed ones need no restart.
pub(crate) fn connector(settings: &TlsSettings) -> Result<TlsConnector> {
    // Named outright: rustls panics when it has to choose between two providers in one program.
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds without aws-lc")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let trusted = match &settings.roots {
        Some(Roots::System) => Some(rustls_native_certs::load_native_certs().certs),
        Some(Roots::File(path)) => Some(certificates("sslrootcert", path)?),
        None if settings.mode >= SslMode::VerifyCa => {
            return Err(Error::config("this sslmode verifies the server, but no root certificate is set")
                .with_remedy("set sslrootcert to the authority's PEM file, or to system for a public authority"));
        }
        None => None,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().flatten().cloned());
    let verifier = Verifier {
        trusted,
        roots,
        check_name: settings.mode == SslMode::VerifyFull,
        algorithms: provider.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .map_err(Error::fatal)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let config = match (&settings.certificate, &settings.key) {
        (None, _) => builder.with_no_client_auth(),
        (Some(_), None) => return Err(Error::config("sslcert is set without sslkey").with_remedy("set both")),
        (Some(certificate), Some(path)) => {
            let key = PrivateKeyDer::from_pem_file(path).map_err(|error| unusable("sslkey", path, error))?;
            let key = provider.key_provider.load_private_key(key).map_err(|error| unusable("sslkey", path, error))?;
            // `with_client_auth_cert` would refuse the version 1 certificates that `openssl x509 -req` makes.
            let identity = CertifiedKey::new(certificates("sslcert", certificate)?, key);
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity)))
        }
    };
    Ok(Arc::new(config).into())
}

pub(crate) async fn handshake(connector: &TlsConnector, host: &str, socket: TcpStream) -> Result<TlsStream<TcpStream>> {
    let name = ServerName::try_from(host.to_owned()).map_err(|_| {
        Error::config("the host is not a name that TLS can carry").with_remedy("use a DNS name or an address")
    })?;
    connector.connect(name, socket).await.map_err(|error| from_io(&error))
}

/// The `tls-server-end-point` value of RFC 5929, if the certificate's signature defines one.
pub(crate) fn channel_binding(stream: &TlsStream<TcpStream>) -> Option<Vec<u8>> {
    let certificate = stream.get_ref().1.peer_certificates()?.first()?;
    let hash = match parse(certificate).ok()?.signature_algorithm.oid {
        rfc5912::MD_5_WITH_RSA_ENCRYPTION
        | rfc5912::SHA_1_WITH_RSA_ENCRYPTION
        | rfc5912::SHA_256_WITH_RSA_ENCRYPTION
        | rfc5912::ECDSA_WITH_SHA_256 => &digest::SHA256,
        rfc5912::SHA_384_WITH_RSA_ENCRYPTION | rfc5912::ECDSA_WITH_SHA_384 => &digest::SHA384,
        rfc5912::SHA_512_WITH_RSA_ENCRYPTION | rfc5912::ECDSA_WITH_SHA_512 => &digest::SHA512,
        _ => return None,
    };
    Some(digest::digest(hash, certificate).as_ref().to_vec())
}

fn certificates(key: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(certificates) if certificates.is_empty() => Err(unusable(key, path, "it holds no certificate")),
        Ok(certificates) => Ok(certificates),
        Err(error) => Err(unusable(key, path, error)),
    }
}

fn unusable(key: &str, path: &Path, why: impl std::fmt::Display) -> Error {
    Error::config(format!("cannot use {key} {}: {why}", path.display()))
        .with_remedy("name a readable PEM file that is not encrypted")
}

fn parse(certificate: &CertificateDer<'_>) -> Result<Certificate, CertificateError> {
    Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)
}

/// The web's rules are too narrow for databases, where self-signed certificates and ones that name the host only
/// in their subject are common, and where most modes skip the name.
#[derive(Debug)]
struct Verifier {
    /// `None` accepts any certificate.
    trusted: Option<Vec<CertificateDer<'static>>>,
    roots: RootCertStore,
    check_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(trusted) = &self.trusted else { return Ok(ServerCertVerified::assertion()) };
        let fields = parse(certificate)?.tbs_certificate;
        if trusted.contains(certificate) {
            let [from, until] = [fields.validity.not_before, fields.validity.not_after];
            if now.as_secs() < from.to_unix_duration().as_secs() {
                return Err(CertificateError::NotValidYet.into());
            } else if now.as_secs() > until.to_unix_duration().as_secs() {
                return Err(CertificateError::Expired.into());
            }
        } else {
            let parsed = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(&parsed, &self.roots, intermediates, now, self.algorithms.all)?;
        }
        if self.check_name {
            if fields.extensions.iter().flatten().any(|extension| extension.extn_id == rfc5280::ID_CE_SUBJECT_ALT_NAME)
            {
                verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
            } else {
                let common_name = fields.subject.0.iter().flat_map(|part| part.0.iter()).find(|a| a.oid == rfc4519::CN);
                if !common_name.is_some_and(|common_name| names_host(common_name.value.value(), &name.to_str())) {
                    return Err(CertificateError::NotValidForName.into());
                }
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    // Both signature checks take the bare key, since rustls's own refuse version 1 certificates in every mode.
    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = parse(certificate)?.tbs_certificate.subject_public_key_info.subject_public_key;
        (self.algorithms.mapping.iter())
            .filter(|(scheme, _)| *scheme == signed.scheme)
            .flat_map(|(_, algorithms)| *algorithms)
            .any(|algorithm| algorithm.verify_signature(key.raw_bytes(), message, signed.signature()).is_ok())
            .then(HandshakeSignatureValid::assertion)
            .ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = parse(certificate)?.tbs_certificate.subject_public_key_info;
        let key = key.to_der().map_err(|_| CertificateError::BadEncoding)?;
        verify_tls13_signature_with_raw_key(message, &key.into(), signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// A leading `*.` stands for exactly one label.
fn names_host(pattern: &[u8], host: &str) -> bool {
    match (pattern.strip_prefix(b"*."), host.split_once('.')) {
        (Some(domain), Some((_, rest))) => domain.eq_ignore_ascii_case(rest.as_bytes()),
        _ => pattern.eq_ignore_ascii_case(host.as_bytes()),
    }
}
