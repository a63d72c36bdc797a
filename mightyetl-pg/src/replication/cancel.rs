//! Stops a command that nobody waits for any more.
//!
//! A server that is waiting to create a slot does not notice a closed socket. Left alone it would finish, and the
//! forgotten slot would hold WAL back for ever.

use mightyetl_core::Result;
use postgres_protocol::message::frontend;

use super::wire::Wire;
use crate::establish::in_time;
use crate::link::Link;
use crate::settings::{Host, Settings};
use crate::tls;

#[derive(Clone)]
pub(super) struct CancelRequest {
    pub(super) settings: Settings,
    pub(super) host: Host,
    pub(super) encrypted: bool,
    pub(super) key: (i32, i32),
}

impl CancelRequest {
    pub(super) async fn send(self) {
        if let Err(error) = in_time(&self.settings, self.deliver()).await {
            tracing::warn!(error = error.cause(), "cannot cancel an abandoned command");
        }
    }

    async fn deliver(&self) -> Result<()> {
        let mut link = Link::dial(&self.settings, &self.host).await?;
        if self.encrypted {
            link = link.encrypt(&tls::connector(&self.settings.tls)?, &self.host, self.settings.tls.mode).await?;
        }
        let mut wire = Wire::new(link);
        wire.send(|out| {
            frontend::cancel_request(self.key.0, self.key.1, out);
            Ok(())
        })
        .await?;
        // The server's only answer is to hang up once it has acted.
        let _ = wire.fill(1).await;
        Ok(())
    }
}

/// Holds a request while a command runs, and sends it if dropped meanwhile.
#[derive(Default)]
pub(super) struct CancelOnDrop(pub(super) Option<CancelRequest>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        if let (Some(request), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(request.send());
        }
    }
}
