//! The librdkafka properties that this producer honours too.

use std::collections::HashMap;

use super::link::Stream;
use super::wire::Fault;
use crate::client::Properties;

pub(crate) struct Access {
    pub(super) client: String,
    pub(super) transaction_timeout_ms: i32,
    pub(super) login: Option<Login>,
    #[cfg(feature = "ssl")]
    tls: Option<openssl::ssl::SslConnector>,
}

pub(super) struct Login {
    pub(super) mechanism: Mechanism,
    /// The mechanism's.
    pub(super) name: String,
    pub(super) user: String,
    pub(super) password: String,
}

pub(super) enum Mechanism {
    Plain,
    #[cfg(feature = "ssl")]
    Scram(openssl::hash::MessageDigest),
}

impl Access {
    /// `None` if any property asks for more than this producer does.
    pub(crate) fn from(properties: &Properties) -> Option<Self> {
        // These are checked elsewhere, and the rest are its own ways.
        const SETTLED: [&str; 4] = ["acks", "enable.idempotence", "isolation.level", "message.max.bytes"];
        const USUAL: [(&str, &str); 2] = [("compression.type", "lz4"), ("partitioner", "murmur2_random")];
        let asks = |property: &(&str, &str)| !SETTLED.contains(&property.0) && !USUAL.contains(property);
        let mut rest: HashMap<_, _> = properties.iter().filter(asks).collect();
        let protocol = rest.remove("security.protocol").unwrap_or_default().to_ascii_lowercase();
        let access = Self {
            client: rest.remove("client.id").unwrap_or("mightyetl").into(),
            transaction_timeout_ms: rest.remove("transaction.timeout.ms").unwrap_or("60000").parse().ok()?,
            login: if protocol.starts_with("sasl") { Some(Login::take(&mut rest)?) } else { None },
            #[cfg(feature = "ssl")]
            tls: if protocol.ends_with("ssl") { Some(super::openssl::connector(&mut rest)?) } else { None },
        };
        (rest.is_empty() && (cfg!(feature = "ssl") || !protocol.ends_with("ssl"))).then_some(access)
    }

    #[cfg_attr(not(feature = "ssl"), expect(unused_variables))]
    pub(super) fn secure(&self, host: &str, socket: Box<dyn Stream>) -> Result<Box<dyn Stream>, Fault> {
        #[cfg(feature = "ssl")]
        if let Some(tls) = &self.tls {
            return super::openssl::handshake(tls, host, socket);
        }
        Ok(socket)
    }
}

impl Login {
    fn take(properties: &mut HashMap<&str, &str>) -> Option<Self> {
        let name = properties.remove("sasl.mechanism")?;
        let mechanism = match name {
            "PLAIN" => Mechanism::Plain,
            #[cfg(feature = "ssl")]
            "SCRAM-SHA-256" => Mechanism::Scram(openssl::hash::MessageDigest::sha256()),
            #[cfg(feature = "ssl")]
            "SCRAM-SHA-512" => Mechanism::Scram(openssl::hash::MessageDigest::sha512()),
            _ => return None,
        };
        let (user, password) = (properties.remove("sasl.username")?, properties.remove("sasl.password")?);
        Some(Self { mechanism, name: name.into(), user: user.into(), password: password.into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn honours(list: &str) -> bool {
        let mut properties = Properties::default();
        list.split_whitespace()
            .filter_map(|pair| pair.split_once('='))
            .for_each(|(name, value)| properties.set(name, value.into()));
        Access::from(&properties).is_some()
    }

    #[test]
    fn no_property_is_passed_over() {
        let login = "sasl.mechanisms=PLAIN sasl.username=u sasl.password=p";
        assert!(honours("") && honours("client.id=a compression.codec=lz4 message.max.bytes=2000000"));
        assert!(honours(&format!("security.protocol=SASL_PLAINTEXT {login}")));
        assert_eq!(
            honours(&format!("security.protocol=sasl_ssl {login}")),
            cfg!(all(feature = "ssl", not(feature = "ssl-vendored")))
        );
        for other in [
            "linger.ms=5",
            "compression.type=zstd",
            "security.protocol=SASL_SSL",
            "security.protocol=SSL ssl.crl.location=x",
        ] {
            assert!(!honours(other), "{other}");
        }
    }
}
