//! The start-up packet and authentication.

use mightyetl_core::{Error, Result};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{self, ChannelBinding, ScramSha256};
use postgres_protocol::message::frontend;
use secrecy::ExposeSecret;
use tokio_postgres::config::ChannelBinding as Binding;

use super::inbox::MAX_MESSAGE;
use super::wire::{Complaint, Wire};
use crate::error::{channel_binding_missing, malformed, password_missing, unsupported_authentication};
use crate::establish::Refusal;
use crate::reader::{Reader, unexpected};
use crate::settings::{Host, Settings};

const OK: u32 = 0;
const CLEARTEXT: u32 = 3;
const MD5: u32 = 5;
const SASL: u32 = 10;
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Ordinary,
    Replication,
}

/// Returns the process id and the secret that a cancel request needs.
pub(super) async fn log_in(
    wire: &mut Wire,
    kind: Kind,
    settings: &Settings,
    host: &Host,
) -> Result<(i32, i32), Refusal> {
    // The warning about a missing publication must arrive, whatever the role's defaults say.
    let options = settings.startup_options() + " -c client_min_messages=warning";
    let parameters = [
        ("user", settings.user()),
        ("database", settings.database()),
        ("application_name", &settings.application_name),
        ("client_encoding", "UTF8"),
        ("options", &options),
    ];
    let parameters = parameters.into_iter().chain((kind == Kind::Replication).then_some(("replication", "database")));
    wire.send(|out| frontend::startup_message(parameters, out)).await?;
    authenticate(wire, settings, host).await?;
    let mut key = (0, 0);
    loop {
        match receive(wire).await? {
            (b'K', mut body) => key = (body.i32()?, body.i32()?),
            (b'Z', _) => break,
            (tag, _) => return Err(unexpected("message", tag).into()),
        }
    }
    wire.inbox.max_message = MAX_MESSAGE;
    Ok(key)
}

async fn authenticate(wire: &mut Wire, settings: &Settings, host: &Host) -> Result<(), Refusal> {
    let password = || settings.password(host).ok_or_else(password_missing);
    let (method, data) = request(wire).await?;
    match method {
        SASL => scram(wire, settings.channel_binding, password()?.expose_secret(), &data).await?,
        OK | CLEARTEXT | MD5 if settings.channel_binding == Binding::Require => {
            return Err(channel_binding_missing().into());
        }
        OK => return Ok(()),
        CLEARTEXT => {
            let password = password()?;
            wire.send(|out| frontend::password_message(password.expose_secret().as_bytes(), out)).await?;
        }
        MD5 => {
            let salt = data.try_into().map_err(|_| malformed("its salt is not four bytes long"))?;
            let hash = md5_hash(settings.user().as_bytes(), password()?.expose_secret().as_bytes(), salt);
            wire.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
        }
        _ => return Err(unsupported_authentication().into()),
    }
    step(wire, OK).await.map(drop)
}

async fn scram(wire: &mut Wire, binding: Binding, password: &str, mechanisms: &[u8]) -> Result<(), Refusal> {
    let offered = |name: &str| mechanisms.split(|&byte| byte == 0).any(|offer| offer == name.as_bytes());
    let (mechanism, binding) = match wire.link.channel_binding().filter(|_| binding != Binding::Disable) {
        Some(hash) if offered(sasl::SCRAM_SHA_256_PLUS) => {
            (sasl::SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(hash))
        }
        _ if binding == Binding::Require => return Err(channel_binding_missing().into()),
        _ if !offered(sasl::SCRAM_SHA_256) => return Err(unsupported_authentication().into()),
        // Saying that we could have bound lets the server notice an offer that was stripped on the way.
        Some(_) => (sasl::SCRAM_SHA_256, ChannelBinding::unrequested()),
        None => (sasl::SCRAM_SHA_256, ChannelBinding::unsupported()),
    };
    let failed = |error| Error::fatal(format!("the server failed SCRAM authentication: {error}"));
    let mut scram = ScramSha256::new(password.as_bytes(), binding);
    wire.send(|out| frontend::sasl_initial_response(mechanism, scram.message(), out)).await?;
    scram.update(&step(wire, SASL_CONTINUE).await?).map_err(failed)?;
    wire.send(|out| frontend::sasl_response(scram.message(), out)).await?;
    Ok(scram.finish(&step(wire, SASL_FINAL).await?).map_err(failed)?)
}

async fn step(wire: &mut Wire, expected: u32) -> Result<Vec<u8>, Refusal> {
    match request(wire).await? {
        (kind, data) if kind == expected => Ok(data),
        _ => Err(malformed("the steps of authentication are out of order").into()),
    }
}

async fn request(wire: &mut Wire) -> Result<(u32, Vec<u8>), Refusal> {
    match receive(wire).await? {
        (b'R', mut body) => Ok((body.u32()?, body.0.to_vec())),
        (tag, _) => Err(unexpected("message", tag).into()),
    }
}

async fn receive(wire: &mut Wire) -> Result<(u8, Reader<'_>), Refusal> {
    match wire.receive().await? {
        (b'E', body) => {
            let complaint = Complaint::parse(body);
            Err(Refusal::new(complaint.as_error(), complaint.fields().code))
        }
        (tag, body) => Ok((tag, Reader(body))),
    }
}
