use std::collections::BTreeMap;
use std::net::{Ipv4Addr, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use crate::port::Port;
use crate::sandbox::Sandbox;
use crate::tools::{installed, try_run};
use crate::{certificates, unique};

/// Describes an [`Ldap`] to start.
#[derive(Clone, Default)]
#[must_use]
pub struct LdapBuilder {
    settings: String,
    durable: bool,
}

impl LdapBuilder {
    /// Adds a line to the database's section of `slapd.conf`.
    pub fn setting(mut self, line: &str) -> Self {
        self.settings += &format!("{line}\n");
        self
    }

    /// Syncs each write to the disk, as a real directory does.
    pub fn durable(mut self) -> Self {
        self.durable = true;
        self
    }

    /// Starts the server, and adds the entry [`Ldap::BASE`].
    pub fn start(self) -> Ldap {
        let (root, sandbox, password) = (installed("openldap"), Sandbox::new("ldap", "KILL"), unique("secret"));
        certificates::issue(&sandbox);
        let schemas = ["core", "cosine", "inetorgperson", "nis"]
            .map(|name| format!("include {}/etc/ldap/schema/{name}.schema\n", root.display()));
        let settings = format!(
            "{}modulepath {}/usr/lib/ldap\nmoduleload back_mdb\n\
             TLSCertificateFile server.crt\nTLSCertificateKeyFile server.key\n\
             database mdb\ndirectory .\nmaxsize 8589934592\nsuffix {}\nrootdn {}\nrootpw {password}\n\
             index objectClass eq\n{}{}",
            schemas.concat(),
            root.display(),
            Ldap::BASE,
            Ldap::ADMIN,
            if self.durable { "" } else { "dbnosync\n" },
            self.settings,
        );
        sandbox.write("slapd.conf", &settings);
        sandbox.write("password", &password);
        let server = Ldap { sandbox, ports: [Port::free(), Port::free()], root, password };
        server.start();
        server.add(&format!("dn: {}\nobjectClass: domain\ndc: example\n", Ldap::BASE));
        server
    }
}

/// A running OpenLDAP with the schemas core, cosine, inetorgperson and nis. It offers StartTLS and LDAPS, with a
/// certificate for `localhost` only.
pub struct Ldap {
    sandbox: Sandbox,
    /// For LDAP, and for LDAPS.
    ports: [Port; 2],
    root: PathBuf,
    password: String,
}

impl Ldap {
    /// The top of the directory.
    pub const BASE: &str = "dc=example,dc=org";
    /// Who may do anything.
    pub const ADMIN: &str = "cn=admin,dc=example,dc=org";

    /// Describes a server for one test's own use. One starts in a fraction of a second.
    pub fn builder() -> LdapBuilder {
        LdapBuilder::default()
    }

    /// The one server that the tests of this process share, each in a [unit](Self::unit). Do not stop it.
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<Ldap> = LazyLock::new(|| Ldap::builder().start());
        &SHARED
    }

    /// The port on 127.0.0.1 for LDAP and StartTLS.
    pub fn port(&self) -> u16 {
        self.ports[0].number
    }

    /// `ldap://localhost:PORT`.
    pub fn url(&self) -> String {
        format!("ldap://localhost:{}", self.port())
    }

    /// `ldaps://localhost:PORT`.
    pub fn ldaps_url(&self) -> String {
        format!("ldaps://localhost:{}", self.ports[1].number)
    }

    /// The password of [`Self::ADMIN`].
    pub fn password(&self) -> &str {
        &self.password
    }

    /// The authority behind its certificate. Each server has its own.
    pub fn ca_file(&self) -> PathBuf {
        self.sandbox.dir().join("ca.crt")
    }

    /// The server's process id.
    pub fn pid(&self) -> u32 {
        self.sandbox.pid()
    }

    /// Ends the server at once.
    pub fn kill(&self) {
        self.sandbox.kill();
    }

    /// Starts the server after [`Self::kill`], and waits until it accepts connections.
    pub fn start(&self) {
        let [plain, secure] = self.ports.each_ref().map(|port| port.number);
        let mut slapd = Command::new(self.root.join("usr/sbin/slapd"));
        let libraries = self.root.join(format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH));
        slapd.env("LD_LIBRARY_PATH", libraries);
        slapd.current_dir(self.sandbox.dir()).args(["-d", "none", "-f", "slapd.conf", "-h"]);
        slapd.arg(format!("ldap://127.0.0.1:{plain} ldaps://127.0.0.1:{secure}"));
        let listens = |port| TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok();
        self.sandbox.start(&mut slapd, |log| log.contains("slapd starting") && listens(plain) && listens(secure));
    }

    /// One of OpenLDAP's clients, such as `ldapadd`, bound as [`Self::ADMIN`].
    pub fn client(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("LDAPNOINIT", "1").args(["-x", "-H", &format!("ldap://127.0.0.1:{}", self.port())]);
        command.args(["-D", Self::ADMIN, "-y"]).arg(self.sandbox.dir().join("password"));
        command
    }

    /// Adds the entries, and applies the change records, of some LDIF.
    #[track_caller]
    pub fn add(&self, ldif: &str) {
        if let Err(error) = try_run(self.client("ldapadd").arg("-M"), ldif) {
            panic!("ldapadd failed: {error}");
        }
    }

    /// Adds an organizational unit that no other test uses, and returns its DN.
    pub fn unit(&self) -> String {
        let name = unique("unit");
        let dn = format!("ou={name},{}", Self::BASE);
        self.add(&format!("dn: {dn}\nobjectClass: organizationalUnit\nou: {name}\n"));
        dn
    }

    /// What `ldapsearch` finds at and below `base`, as LDIF without folding. Nothing if `base` is not there.
    #[track_caller]
    pub fn search(&self, base: &str, filter: &str, attributes: &[&str]) -> String {
        let mut search = self.client("ldapsearch");
        match try_run(search.args(["-LLL", "-o", "ldif-wrap=no", "-b", base, filter]).args(attributes), "") {
            Ok(found) => found,
            Err(error) if error.contains("No such object (32)") => String::new(),
            Err(error) => panic!("ldapsearch failed: {error}"),
        }
    }

    /// How many entries at and below `base` match the filter.
    pub fn count(&self, base: &str, filter: &str) -> usize {
        self.search(base, filter, &["1.1"]).lines().filter(|line| line.starts_with("dn:")).count()
    }

    /// The entries at and below `base`: for each DN, as `ldapsearch` prints it, its other lines in sorted order.
    pub fn entries(&self, base: &str) -> BTreeMap<String, Vec<String>> {
        let entry = |text: &str| {
            let mut lines = text.lines();
            let dn = lines.next()?.trim_start_matches("dn:").trim_start().to_owned();
            let mut lines: Vec<_> = lines.map(str::to_owned).collect();
            lines.sort();
            Some((dn, lines))
        };
        self.search(base, "(objectClass=*)", &[]).split("\n\n").filter_map(entry).collect()
    }
}
