use std::path::Path;
use std::process::Command;

use crate::sandbox::Sandbox;
use crate::tools::run;

/// Makes a new authority (`ca.crt`) and has it sign `server.crt` for the host `localhost` and `client.crt` for the
/// user `postgres`. Each has its PKCS #8 key beside it, ending in `.key`.
pub(crate) fn issue(sandbox: &Sandbox) {
    sandbox.write(
        "openssl.cnf",
        "[req]\ndistinguished_name = name\n[name]\n\
         [ca]\nbasicConstraints = critical, CA:true\nkeyUsage = critical, keyCertSign\n\
         [server]\nsubjectAltName = DNS:localhost\nextendedKeyUsage = serverAuth\n\
         [client]\nextendedKeyUsage = clientAuth\n",
    );
    let dir = sandbox.dir();
    let request = "req -config openssl.cnf -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes";
    let authority = crate::unique("authority");
    openssl(dir, &format!("{request} -x509 -days 30 -extensions ca -subj /CN={authority} -keyout ca.key -out ca.crt"));
    for (file, name) in [("server", "localhost"), ("client", "postgres")] {
        openssl(dir, &format!("{request} -subj /CN={name} -keyout {file}.key -out {file}.csr"));
        let sign = "x509 -req -days 30 -CA ca.crt -CAkey ca.key -CAcreateserial -extfile openssl.cnf";
        openssl(dir, &format!("{sign} -extensions {file} -in {file}.csr -out {file}.crt"));
    }
}

fn openssl(dir: &Path, arguments: &str) {
    run(Command::new("openssl").current_dir(dir).args(arguments.split(' ')));
}
