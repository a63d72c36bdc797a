use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::thread;
use std::time::{Duration, Instant};

/// A TCP proxy on loopback that breaks or slows connections on request. Dropping it cuts them.
pub struct Proxy {
    port: u16,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    links: Vec<Weak<Link>>,
    /// Kept open even after both peers have gone quiet or away.
    silenced: Vec<Arc<Link>>,
    delay: Duration,
    closed: bool,
}

/// One connection. Its sockets close when nothing holds it any more.
struct Link {
    sockets: [TcpStream; 2],
    silent: AtomicBool,
}

impl Link {
    fn cut(&self) {
        for socket in &self.sockets {
            socket.shutdown(Shutdown::Both).ok();
        }
    }
}

impl Proxy {
    /// Forwards a new port to this port of 127.0.0.1.
    pub fn to(target: u16) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("cannot listen on 127.0.0.1");
        let port = listener.local_addr().expect("a listener has an address").port();
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !shared.lock().unwrap().closed) {
                // While the target is down, its clients see their connections closed.
                connect(client, target, &shared).ok();
            }
        });
        Self { port, state }
    }

    /// The port to connect to.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Closes all current connections. New ones work.
    pub fn cut(&self) {
        let mut state = self.state.lock().unwrap();
        state.links.drain(..).filter_map(|link| link.upgrade()).for_each(|link| link.cut());
        state.silenced.clear();
    }

    /// Leaves all current connections open on both sides, and passes nothing more, not even a close. New ones work.
    pub fn silence(&self) {
        let mut state = self.state.lock().unwrap();
        state.silenced = state.links.iter().filter_map(Weak::upgrade).collect();
        state.silenced.iter().for_each(|link| link.silent.store(true, SeqCst));
    }

    /// Delays what passes from now on by this much in each direction, without limiting bandwidth.
    pub fn delay(&self, one_way: Duration) {
        self.state.lock().unwrap().delay = one_way;
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.lock().unwrap().closed = true;
        self.cut();
        // Wakes the thread that accepts.
        TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).ok();
    }
}

fn connect(client: TcpStream, target: u16, state: &Arc<Mutex<State>>) -> io::Result<()> {
    let server = TcpStream::connect((Ipv4Addr::LOCALHOST, target))?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let link = Arc::new(Link { sockets: [client, server], silent: AtomicBool::new(false) });
    state.lock().unwrap().links.push(Arc::downgrade(&link));
    for from in [0, 1] {
        let (link, state) = (link.clone(), state.clone());
        thread::spawn(move || forward(&link, from, &state));
    }
    Ok(())
}

/// Passes one direction on. Reading runs ahead of writing, so that a delay is paid once and not for each chunk.
fn forward(link: &Link, from: usize, state: &Mutex<State>) {
    let (mut source, mut sink) = (&link.sockets[from], &link.sockets[1 - from]);
    // Bounded, so that a peer that stops reading still holds the other back.
    let (sender, receiver) = mpsc::sync_channel::<(Instant, Vec<u8>)>(4096);
    thread::scope(|scope| {
        scope.spawn(move || {
            for (due, chunk) in receiver {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                if link.silent.load(SeqCst) {
                    continue;
                }
                if chunk.is_empty() {
                    sink.shutdown(Shutdown::Write).ok();
                } else if sink.write_all(&chunk).is_err() {
                    return link.cut();
                }
            }
        });
        let mut buffer = vec![0; 64 * 1024];
        loop {
            let length = source.read(&mut buffer).unwrap_or(0);
            let due = Instant::now() + state.lock().unwrap().delay;
            if sender.send((due, buffer[..length].to_vec())).is_err() || length == 0 {
                return drop(sender);
            }
        }
    });
}
