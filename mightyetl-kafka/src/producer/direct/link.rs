//! One connection to a broker, signed in.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};

use super::Stop;
use super::access::{Access, Login, Mechanism};
use super::wire::{Address, Fault, Request, Response};

/// How long a blocked call may keep a stop waiting.
const SLICE: Duration = Duration::from_secs(1);
/// Longer than a broker may wait for its replicas, and short enough to leave time for another try.
const SILENCE: Duration = Duration::from_secs(20);
/// Routers forget an idle connection without telling either end.
const LONGEST_IDLE: Duration = Duration::from_secs(120);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const LARGEST_RESPONSE: usize = 100 << 20;

pub(super) trait Stream: Read + Write {}

impl<S: Read + Write> Stream for S {}

pub(super) struct Link {
    stream: Box<dyn Stream>,
    client: String,
    correlation: i32,
    used: Instant,
}

impl Link {
    pub(super) fn connect(address @ (host, port): &Address, access: &Access, stop: Stop) -> Result<Self, Fault> {
        let socket = Socket::connect(address, stop);
        let socket = socket.map_err(|error| Fault::Broken(format!("cannot connect to {host}:{port}: {error}")))?;
        let mut link = Self {
            stream: access.secure(host, Box::new(socket))?,
            client: access.client.clone(),
            correlation: 0,
            used: Instant::now(),
        };
        if let Some(Login { mechanism, name, user, password }) = &access.login {
            link.call(Request::sasl_handshake(name))?.sasl_agreed()?;
            let mut say = |message: &str| link.call(Request::sasl_authenticate(message))?.sasl_reply();
            match mechanism {
                Mechanism::Plain => _ = say(&format!("\0{user}\0{password}"))?,
                #[cfg(feature = "ssl")]
                Mechanism::Scram(digest) => super::openssl::scram(*digest, user, password, &mut say)?,
            }
        }
        Ok(link)
    }

    pub(super) fn is_stale(&self) -> bool {
        self.used.elapsed() > LONGEST_IDLE
    }

    pub(super) fn call(&mut self, request: Request) -> Result<Response, Fault> {
        self.send(request)?;
        self.receive()
    }

    pub(super) fn send(&mut self, mut request: Request) -> Result<(), Fault> {
        self.used = Instant::now();
        self.correlation = self.correlation.wrapping_add(1) & i32::MAX;
        request.body.splice(..0, request.header(self.correlation, &self.client));
        Ok(self.stream.write_all(&request.body)?)
    }

    pub(super) fn receive(&mut self) -> Result<Response, Fault> {
        let mut length = [0; 4];
        self.stream.read_exact(&mut length)?;
        let length = u32::from_be_bytes(length) as usize;
        if length > LARGEST_RESPONSE {
            return Err(Fault::Broken("a broker's response is too large".into()));
        }
        let mut body = vec![0; length];
        self.stream.read_exact(&mut body)?;
        let mut body = Bytes::from(body);
        match body.try_get_i32()? == self.correlation {
            true => Ok(Response(body)),
            false => Err(Fault::Broken("a broker answered another request".into())),
        }
    }
}

/// A socket that gives up on a silent broker, and soon after a stop.
struct Socket(TcpStream, Stop);

impl Socket {
    fn connect((host, port): &Address, stop: Stop) -> io::Result<Self> {
        let mut socket = Err(ErrorKind::AddrNotAvailable.into());
        for address in (host.as_str(), *port).to_socket_addrs()? {
            socket = socket.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
        }
        let socket = socket?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(SLICE))?;
        socket.set_write_timeout(Some(SLICE))?;
        Ok(Self(socket, stop))
    }

    fn patiently(&mut self, mut call: impl FnMut(&mut TcpStream) -> io::Result<usize>) -> io::Result<usize> {
        let started = Instant::now();
        loop {
            match call(&mut self.0) {
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut | ErrorKind::Interrupted) =>
                {
                    if self.1.check().is_err() || started.elapsed() > SILENCE {
                        return Err(io::Error::new(ErrorKind::TimedOut, "a broker does not answer"));
                    }
                }
                outcome => return outcome,
            }
        }
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.patiently(|socket| socket.read(buffer))
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.patiently(|socket| socket.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
