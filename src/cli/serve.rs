//! `mightyetl serve`.

use std::path::Path;

use futures_util::StreamExt;
use mightyetl::server::{Config, Service};
use mightyetl::{Error, Result, registry};
use tokio::net::TcpListener;
use tokio::sync::Notify;

use super::run::signals;

pub async fn serve(address: &str, file: Option<&Path>) -> Result<()> {
    let mut signals = std::pin::pin!(signals()?);
    let config = file.map_or_else(Config::from_env, Config::from_file)?;
    let cannot_listen = |error: std::io::Error| {
        let new = if error.kind() == std::io::ErrorKind::InvalidInput { Error::config } else { Error::fatal };
        new(format!("cannot listen on {address}: {error}"))
            .with_remedy("give --listen an address of this machine and a free port, such as 127.0.0.1:8080")
    };
    let listener = TcpListener::bind(address).await.map_err(cannot_listen)?;
    let address = listener.local_addr().map_err(cannot_listen)?;

    let stop = Notify::new();
    let serve = async {
        let service = Service::start(config, registry()).await?;
        tracing::info!("listening on http://{address}");
        service.serve(listener, stop.notified()).await;
        Ok(())
    };
    let obey_signals = async {
        signals.next().await;
        tracing::info!("finishing the requests under way and stopping; a second signal exits at once");
        stop.notify_one();
        signals.next().await;
        Err(Error::fatal("stopped without finishing the requests under way"))
    };
    tokio::select! {
        done = serve => done,
        done = obey_signals => done,
    }
}
