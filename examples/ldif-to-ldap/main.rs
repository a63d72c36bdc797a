//! A staged migration from LDIF to LDAP that fails, is killed and is retried. `run`, beside this file, builds and runs it.

mod migration;
mod users;

fn main() {
    let count = std::env::args().nth(1).map_or(100_000, |count| count.parse().expect("a number of users"));
    // Cargo puts examples in a folder beside the program.
    let program = std::env::current_exe().expect("it has a path").with_file_name("../mightyetl");
    migration::migrate(&program, count);
}
