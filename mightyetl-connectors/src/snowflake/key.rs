//! Key-pair sign-in: a short-lived JSON Web Token, signed with the user's RSA key.

use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use mightyetl_core::{Error, Result};
use ring::digest::{SHA256, digest};
use ring::rand::SystemRandom;
use ring::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use rustls::pki_types::alg_id::RSA_ENCRYPTION;
use rustls::sign::public_key_to_spki;
use serde_json::json;

/// Snowflake allows an hour at most.
pub(super) const LIFETIME: Duration = Duration::from_mins(50);

/// Signs in as one user of one account.
pub(super) struct Key {
    pair: RsaKeyPair,
    /// `ACCOUNT.USER`.
    subject: String,
}

impl Key {
    /// Reads PKCS #8 or PKCS #1, as PEM or as its bare base64, whatever has become of its line breaks.
    pub(super) fn parse(text: &str, account: &str, user: &str) -> Result<Self> {
        if text.contains("ENCRYPTED PRIVATE KEY-") || text.contains("4,ENCRYPTED") {
            return Err(Error::config("the private key is encrypted, and mightyETL takes no passphrase").with_remedy(
                "decrypt it with `openssl pkey -in rsa_key.p8`, and keep the result in a secret or in a file of mode 600",
            ));
        }
        let unusable = || {
            Error::config("the private key is not an RSA key of 2048 to 4096 bits in PEM").with_remedy(
                "give the text from -----BEGIN PRIVATE KEY----- on in `private_key`, or its path in `private_key_file`",
            )
        };
        let body = text.split_once("PRIVATE KEY-----").map_or(text, |(_, rest)| rest);
        let body = body.split("-----").next().unwrap_or_default().replace("\\n", "").replace("\\r", "");
        let der = STANDARD.decode(body.split_whitespace().collect::<String>()).map_err(|_| unusable())?;
        let pair = RsaKeyPair::from_pkcs8(&der).or_else(|_| RsaKeyPair::from_der(&der)).map_err(|_| unusable())?;
        Ok(Self { pair, subject: format!("{}.{user}", account_in_token(account)).to_uppercase() })
    }

    /// Whom it signs in as.
    pub(super) fn subject(&self) -> &str {
        &self.subject
    }

    /// What `DESCRIBE USER` shows as `RSA_PUBLIC_KEY_FP`.
    pub(super) fn fingerprint(&self) -> String {
        let public_key = public_key_to_spki(&RSA_ENCRYPTION, self.pair.public());
        format!("SHA256:{}", STANDARD.encode(digest(&SHA256, &public_key)))
    }

    /// A token that is good from now on for [`LIFETIME`].
    pub(super) fn token(&self) -> Result<String> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let claims = json!({
            "iss": format!("{}.{}", self.subject, self.fingerprint()),
            "sub": self.subject,
            "iat": now.as_secs(),
            "exp": (now + LIFETIME).as_secs(),
        });
        let header = URL_SAFE_NO_PAD.encode(r#"{"alg":"RS256","typ":"JWT"}"#);
        let signed = format!("{header}.{}", URL_SAFE_NO_PAD.encode(claims.to_string()));
        let mut signature = vec![0; self.pair.public().modulus_len()];
        (self.pair.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), signed.as_bytes(), &mut signature))
            .map_err(|_| Error::fatal("cannot sign with the private key").with_remedy("make a new key pair"))?;
        Ok(format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature)))
    }
}

/// How much longer a token that Snowflake issued is good, if it says.
pub(super) fn time_left(token: &str) -> Option<Duration> {
    let claims = URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?.trim_end_matches('=')).ok()?;
    let expiry = serde_json::from_slice::<serde_json::Value>(&claims).ok()?["exp"].as_u64()?;
    Duration::from_secs(expiry).checked_sub(SystemTime::UNIX_EPOCH.elapsed().ok()?)
}

/// An account without its region or, for a global address, without its replication suffix.
fn account_in_token(account: &str) -> &str {
    let end = if account.to_ascii_lowercase().contains(".global") { '-' } else { '.' };
    account.split(end).next().unwrap_or(account)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_names_the_account_without_its_region() {
        assert_eq!(account_in_token("myorg-my_account"), "myorg-my_account");
        assert_eq!(account_in_token("xy12345.us-east-2.aws"), "xy12345");
        assert_eq!(account_in_token("myorg-shop.privatelink"), "myorg-shop");
        assert_eq!(account_in_token("xy12345-a1b2.global"), "xy12345");
    }
}
