//! TLS and SCRAM, by the OpenSSL that librdkafka uses, so that both trust the same servers.

use std::collections::HashMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use openssl::error::ErrorStack;
use openssl::hash::{MessageDigest, hash};
use openssl::pkey::PKey;
use openssl::sign::Signer;
use openssl::ssl::{HandshakeError, SslConnector, SslMethod};
use openssl::x509::X509VerifyResult;
use openssl::x509::store::X509StoreBuilder;
use rdkafka::error::RDKafkaErrorCode as Code;

use super::link::Stream;
use super::wire::Fault;
use crate::client::sort;

/// Takes the properties of TLS. Files that it cannot use are left to librdkafka, which reads more kinds and says why not.
pub(super) fn connector(properties: &mut HashMap<&str, &str>) -> Option<SslConnector> {
    let mut tls = SslConnector::builder(SslMethod::tls_client()).ok()?;
    match properties.remove("ssl.ca.location") {
        Some(file) => {
            tls.set_cert_store(X509StoreBuilder::new().ok()?.build());
            tls.set_ca_file(file).ok()?;
        }
        // Only librdkafka finds the system's authorities for an OpenSSL that is built in.
        None if cfg!(feature = "ssl-vendored") => return None,
        None => {}
    }
    if let Some(file) = properties.remove("ssl.certificate.location") {
        tls.set_certificate_chain_file(file).ok()?;
        // Without a passphrase, OpenSSL would ask the terminal for one.
        let key = std::fs::read(properties.remove("ssl.key.location")?).ok()?;
        tls.set_private_key(&*PKey::private_key_from_pem_passphrase(&key, b"").ok()?).ok()?;
    }
    Some(tls.build())
}

pub(super) fn handshake(tls: &SslConnector, host: &str, socket: Box<dyn Stream>) -> Result<Box<dyn Stream>, Fault> {
    match tls.connect(host, socket) {
        Ok(stream) => Ok(Box::new(stream)),
        Err(HandshakeError::Failure(stream)) if stream.ssl().verify_result() != X509VerifyResult::OK => {
            let cause = format!("the certificate of {host} is not trusted: {}", stream.ssl().verify_result());
            Err(Fault::Lasting(sort(Code::SSL, &cause)))
        }
        Err(HandshakeError::Failure(stream) | HandshakeError::WouldBlock(stream)) => {
            Err(Fault::Broken(format!("TLS with {host} failed: {}", stream.error())))
        }
        Err(HandshakeError::SetupFailure(error)) => Err(error.into()),
    }
}

/// Signs in by RFC 5802, and checks that the broker knew the password too.
pub(super) fn scram(
    digest: MessageDigest,
    user: &str,
    password: &str,
    say: &mut dyn FnMut(&str) -> Result<String, Fault>,
) -> Result<(), Fault> {
    let impostor = || Fault::Lasting(sort(Code::Authentication, "the broker's SCRAM reply is wrong"));
    let sign = |key: &[u8], text: &str| Signer::new(digest, &*PKey::hmac(key)?)?.sign_oneshot_to_vec(text.as_bytes());
    let mut nonce = [0; 24];
    openssl::rand::rand_bytes(&mut nonce)?;
    let nonce = STANDARD.encode(nonce);
    let first = format!("n={},r={nonce}", user.replace('=', "=3D").replace(',', "=2C"));
    let challenge = say(&format!("n,,{first}"))?;

    let field = |name| challenge.split(',').find_map(|field| field.strip_prefix(name));
    let both_nonces = field("r=").filter(|both| both.starts_with(&nonce)).ok_or_else(impostor)?;
    let salt = field("s=").and_then(|salt| STANDARD.decode(salt).ok()).ok_or_else(impostor)?;
    let rounds = field("i=").and_then(|rounds| rounds.parse().ok()).filter(|rounds| (4096..=1 << 20).contains(rounds));
    let mut salted = vec![0; digest.size()];
    openssl::pkcs5::pbkdf2_hmac(password.as_bytes(), &salt, rounds.ok_or_else(impostor)?, digest, &mut salted)?;

    let last = format!("c=biws,r={both_nonces}");
    let transcript = format!("{first},{challenge},{last}");
    let key = sign(&salted, "Client Key")?;
    let proof: Vec<_> =
        key.iter().zip(sign(&hash(digest, &key)?, &transcript)?).map(|(key, mask)| key ^ mask).collect();
    let verdict = say(&format!("{last},p={}", STANDARD.encode(proof)))?;
    let expected = format!("v={}", STANDARD.encode(sign(&sign(&salted, "Server Key")?, &transcript)?));
    if verdict.split(',').next() == Some(&expected) { Ok(()) } else { Err(impostor()) }
}

impl From<ErrorStack> for Fault {
    fn from(error: ErrorStack) -> Self {
        Self::Broken(format!("OpenSSL failed: {error}"))
    }
}
