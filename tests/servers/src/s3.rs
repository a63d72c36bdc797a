use std::fs;
use std::process::Command;
use std::sync::LazyLock;

use crate::port::Port;
use crate::sandbox::Sandbox;
use crate::tools::installed;

/// A running MinIO: S3's API over plain HTTP, with conditional puts. Buckets are addressed by path.
///
/// Give every client the endpoint, the region and both keys. Without them, clients look for a cloud's metadata service.
pub struct S3 {
    sandbox: Sandbox,
    port: Port,
}

impl S3 {
    /// The only user's access key id.
    pub const ACCESS_KEY: &str = "mightyetl";
    /// The only user's secret access key.
    pub const SECRET_KEY: &str = "throwaway-secret";
    /// The region that requests are signed for.
    pub const REGION: &str = "us-east-1";

    /// The one server that the tests of this process share.
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<S3> = LazyLock::new(S3::start);
        &SHARED
    }

    fn start() -> Self {
        let s3 = Self { sandbox: Sandbox::new("s3", "KILL"), port: Port::free() };
        let mut server = Command::new(installed("minio").join("minio"));
        server.current_dir(s3.sandbox.dir()).env_clear().env("HOME", s3.sandbox.dir());
        server.envs([("MINIO_ROOT_USER", Self::ACCESS_KEY), ("MINIO_ROOT_PASSWORD", Self::SECRET_KEY)]);
        server.envs(["MINIO_UPDATE", "MINIO_CALLHOME_ENABLE", "MINIO_BROWSER"].map(|name| (name, "off")));
        server.args(["server", "data", "--address", &s3.address()]);
        s3.sandbox.start(&mut server, |log| log.contains("API: "));
        s3
    }

    /// `127.0.0.1:PORT`.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port.number)
    }

    /// The port, for a [`Proxy`](crate::Proxy).
    pub fn port(&self) -> u16 {
        self.port.number
    }

    /// `http://127.0.0.1:PORT`.
    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address())
    }

    /// Makes an empty bucket, and returns its name.
    pub fn bucket(&self) -> String {
        let name = crate::unique("bucket").replace('_', "-");
        // To MinIO on a single drive, a folder is a bucket.
        fs::create_dir(self.sandbox.dir().join("data").join(&name)).expect("cannot make a bucket");
        name
    }

    /// All that a client needs, under the names that object_store and the `deltalake` package take.
    pub fn options(&self) -> [(&'static str, String); 5] {
        [
            ("aws_endpoint", self.endpoint()),
            ("aws_region", Self::REGION.to_owned()),
            ("aws_access_key_id", Self::ACCESS_KEY.to_owned()),
            ("aws_secret_access_key", Self::SECRET_KEY.to_owned()),
            ("aws_allow_http", "true".to_owned()),
        ]
    }
}
