use std::net::{Ipv4Addr, TcpListener, UdpSocket};

/// A loopback TCP port that stays ours while its server is down.
///
/// It lies below the range that outgoing connections use. Holding the UDP port of the same number keeps other test
/// processes from choosing it.
pub(crate) struct Port {
    pub(crate) number: u16,
    _claim: UdpSocket,
}

impl Port {
    pub(crate) fn free() -> Self {
        let claim = |number| {
            let claim = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            Some(Self { number, _claim: claim })
        };
        (0..1000).find_map(|_| claim(12_000 + (crate::random() % 20_000) as u16)).expect("no free port on 127.0.0.1")
    }
}
