//! The byte stream to one server: TCP, TLS or a Unix socket.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::BytesMut;
use mightyetl_core::{Error, Result};
use postgres_protocol::message::frontend;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::error::{from_io, malformed};
use crate::settings::{Host, Settings, SslMode};
use crate::tls;

pub(crate) enum Link {
    Tcp(TcpStream),
    Tls(Box<tokio_rustls::client::TlsStream<TcpStream>>),
    #[cfg(unix)]
    Unix(tokio::net::UnixStream),
}

impl Link {
    /// Connects without encryption, to the host's address or else to its Unix socket.
    pub(crate) async fn dial(settings: &Settings, host: &Host) -> Result<Self> {
        let link = match host.address {
            Some(address) => dial_tcp(settings, SocketAddr::new(address, host.port)).await,
            #[cfg(unix)]
            None => {
                tokio::net::UnixStream::connect(format!("{}/.s.PGSQL.{}", host.name, host.port)).await.map(Self::Unix)
            }
            #[cfg(not(unix))]
            None => Err(io::ErrorKind::Unsupported.into()),
        };
        link.map_err(|error| {
            Error::transient(error).with_remedy("check the host and port, and that the server is running")
        })
    }

    /// Asks for TLS. The link stays as it is if the server has none and `mode` can do without.
    pub(crate) async fn encrypt(self, connector: &TlsConnector, host: &Host, mode: SslMode) -> Result<Self> {
        let Self::Tcp(mut socket) = self else { return Ok(self) };
        let mut request = BytesMut::new();
        frontend::ssl_request(&mut request);
        socket.write_all(&request).await.map_err(|error| from_io(&error))?;
        // One unbuffered byte, so that nothing sent in the clear is later taken for encrypted.
        match socket.read_u8().await.map_err(|error| from_io(&error))? {
            b'S' => Ok(Self::Tls(Box::new(tls::handshake(connector, &host.name, socket).await?))),
            b'N' if mode < SslMode::Require => Ok(Self::Tcp(socket)),
            b'N' => Err(Error::fatal("the server does not offer TLS, which the sslmode demands")
                .with_remedy("turn ssl on in the server, or set sslmode=prefer")),
            b'E' => Err(Error::transient("the server cannot take a connection now")),
            _ => Err(malformed("it does not answer the request for TLS")),
        }
    }

    pub(crate) fn is_encrypted(&self) -> bool {
        matches!(self, Self::Tls(_))
    }

    /// The TCP socket underneath, if there is one.
    pub(crate) fn tcp(&self) -> Option<&TcpStream> {
        match self {
            Self::Tcp(socket) => Some(socket),
            Self::Tls(stream) => Some(stream.get_ref().0),
            #[cfg(unix)]
            Self::Unix(_) => None,
        }
    }

    pub(crate) fn channel_binding(&self) -> Option<Vec<u8>> {
        if let Self::Tls(stream) = self { tls::channel_binding(stream) } else { None }
    }
}

async fn dial_tcp(settings: &Settings, address: SocketAddr) -> io::Result<Link> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    let socket = SockRef::from(&stream);
    if let Some(wanted) = settings.keepalives {
        let keepalive = wanted.idle.into_iter().fold(TcpKeepalive::new(), TcpKeepalive::with_time);
        let keepalive = wanted.interval.into_iter().fold(keepalive, TcpKeepalive::with_interval);
        let keepalive = wanted.count.into_iter().fold(keepalive, TcpKeepalive::with_retries);
        socket.set_tcp_keepalive(&keepalive)?;
    }
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(settings.tcp_user_timeout)?;
    Ok(Link::Tcp(stream))
}

macro_rules! forward {
    ($link:ident.$method:ident($($argument:ident),*)) => {
        match $link.get_mut() {
            Link::Tcp(stream) => Pin::new(stream).$method($($argument),*),
            Link::Tls(stream) => Pin::new(stream).$method($($argument),*),
            #[cfg(unix)]
            Link::Unix(stream) => Pin::new(stream).$method($($argument),*),
        }
    };
}

impl AsyncRead for Link {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        forward!(self.poll_read(cx, buf))
    }
}

impl AsyncWrite for Link {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        forward!(self.poll_write(cx, buf))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        forward!(self.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        forward!(self.poll_shutdown(cx))
    }
}
