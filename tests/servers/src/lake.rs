use crate::S3;
use crate::sandbox::Sandbox;

/// An empty place for Delta tables, and two readers of them: Python's `deltalake` package and DuckDB's delta extension.
pub struct Lake {
    root: String,
    place: Place,
}

enum Place {
    Folder { _removed_when_dropped: Sandbox },
    Bucket(&'static S3),
}

impl Lake {
    /// In a temporary folder.
    pub fn local() -> Self {
        let folder = Sandbox::new("lake", "KILL");
        Self { root: folder.dir().display().to_string(), place: Place::Folder { _removed_when_dropped: folder } }
    }

    /// In a new bucket of the shared [`S3`].
    pub fn on_s3() -> Self {
        let s3 = S3::shared();
        Self { root: format!("s3://{}/lake", s3.bucket()), place: Place::Bucket(s3) }
    }

    /// The folder, or `s3://BUCKET/PREFIX`.
    pub fn root(&self) -> &str {
        &self.root
    }

    /// The keys that point a `delta` target here, in YAML's flow style.
    pub fn config(&self) -> String {
        let path = format!("path: '{}'", self.root);
        let Place::Bucket(s3) = self.place else { return path };
        let keys = format!("access_key_id: {}, secret_access_key: {}", S3::ACCESS_KEY, S3::SECRET_KEY);
        format!("{path}, s3: {{endpoint: '{}', region: {}, {keys}}}", s3.endpoint(), S3::REGION)
    }

    /// Runs a Python program that may use what `lake.py` defines, and returns what it prints.
    #[track_caller]
    pub fn python(&self, program: &str) -> String {
        let options = match self.place {
            Place::Folder { .. } => "None".to_owned(),
            Place::Bucket(s3) => format!("dict({:?})", s3.options()),
        };
        // The readers' threads can abort an interpreter that is shutting down.
        let end = "import os, sys\nsys.stdout.flush()\nos._exit(0)";
        crate::python(&format!(
            "ROOT, OPTIONS = {:?}, {options}\n{}\n{program}\n{end}",
            self.root,
            include_str!("lake.py")
        ))
    }
}
