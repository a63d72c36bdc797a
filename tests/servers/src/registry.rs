use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use crate::certificates;
use crate::port::Port;
use crate::sandbox::Sandbox;
use crate::tools::{installed, java, run};

/// Where Apicurio has Confluent's REST API.
const API: &str = "apis/ccompat/v6";

/// A running Apicurio Registry, in memory. Like Confluent's, it holds subjects to BACKWARD compatibility.
pub struct Apicurio {
    sandbox: Sandbox,
    /// Of the plain and the secure listener.
    ports: [Port; 2],
}

impl Apicurio {
    /// The one registry that the tests of this process share.
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<Apicurio> = LazyLock::new(Apicurio::start);
        &SHARED
    }

    fn start() -> Self {
        let registry = Self { sandbox: Sandbox::new("apicurio", "KILL"), ports: [Port::free(), Port::free()] };
        let (dir, folder) = (registry.sandbox.dir(), installed("apicurio"));
        certificates::issue(&registry.sandbox);
        let trust = "-importcert -noprompt -file ca.crt -keystore trusted.p12 -storepass throwaway";
        run(Command::new(folder.join("keytool")).current_dir(dir).args(trust.split(' ')));
        // One thread, since its storage in memory fails requests that come at the same time.
        let settings = format!(
            "quarkus.http.host=127.0.0.1
             quarkus.http.port={}
             quarkus.http.ssl-port={}
             quarkus.http.ssl.certificate.files=server.crt
             quarkus.http.ssl.certificate.key-files=server.key
             quarkus.http.ssl.certificate.trust-store-file=trusted.p12
             quarkus.http.ssl.certificate.trust-store-password=throwaway
             quarkus.http.ssl.client-auth=required
             quarkus.thread-pool.max-threads=1",
            registry.ports[0].number, registry.ports[1].number
        );
        let mut server = java("apicurio", true);
        server.current_dir(dir).args(settings.split_whitespace().map(|setting| format!("-D{setting}")));
        server.arg("-jar").arg(folder.join("registry.jar"));
        registry.sandbox.start(&mut server, |log| log.contains("Listening on"));
        let (body, mut answer) = (r#"{"compatibility":"BACKWARD"}"#, String::new());
        let headers = format!("Content-Type: application/json\r\nContent-Length: {}", body.len());
        let asked = TcpStream::connect(("127.0.0.1", registry.ports[0].number)).and_then(|mut socket| {
            write!(socket, "PUT /{API}/config HTTP/1.0\r\nHost: localhost\r\n{headers}\r\n\r\n{body}")?;
            socket.read_to_string(&mut answer)
        });
        assert!(answer.ends_with(body), "cannot set the registry's compatibility: {asked:?} {answer}");
        registry
    }

    /// The URL of the plain listener.
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}/{API}", self.ports[0].number)
    }

    /// The URL of the listener with TLS, which wants a client's certificate.
    pub fn secure_url(&self) -> String {
        format!("https://localhost:{}/{API}", self.ports[1].number)
    }

    /// One of `ca.crt`, `client.crt` and `client.key`.
    pub fn file(&self, name: &str) -> PathBuf {
        self.sandbox.dir().join(name)
    }
}
