//! Generated users, a few of whom have a flaw for each stage.

use std::fmt::Write;

#[derive(Clone, Copy, PartialEq)]
pub enum Flaw {
    /// The export has garbled a value, so the source cannot parse the entry.
    Garbled,
    /// The address is at a domain that a step does not allow.
    OldMail,
    /// The entry belongs in a unit that the directory lacks.
    Contractor,
}

pub struct User {
    number: u64,
    pub flaw: Option<Flaw>,
}

pub fn generate(count: u64) -> Vec<User> {
    let flaw = |number| match number {
        _ if number > count - count / 200 => Some(Flaw::Contractor),
        _ if number % 500 == 7 => Some(Flaw::Garbled),
        _ if number % 100 == 3 => Some(Flaw::OldMail),
        _ => None,
    };
    (1..=count).map(|number| User { number, flaw: flaw(number) }).collect()
}

/// The old directory's export: one unit, and the users.
pub fn export(users: &[User], is_mended: bool) -> String {
    let mut ldif =
        "version: 1\n\ndn: ou=people,dc=old,dc=test\nobjectClass: organizationalUnit\nou: people\n".to_owned();
    for user in users {
        _ = write!(ldif, "\ndn: {}\n", user.dn("dc=old,dc=test"));
        for line in user.attributes() {
            let is_garbled = user.flaw == Some(Flaw::Garbled) && !is_mended && line.starts_with("sn:");
            _ = writeln!(ldif, "{}", if is_garbled { "sn:: ?garbled?" } else { &line });
        }
    }
    ldif
}

impl User {
    pub fn dn(&self, base: &str) -> String {
        let unit = if self.flaw == Some(Flaw::Contractor) { "contractors" } else { "people" };
        format!("uid=user{},ou={unit},{base}", self.number)
    }

    fn names(&self) -> (&'static str, String) {
        (["Ada", "Bo", "Cy", "Di", "Ed"][self.number as usize % 5], format!("Family{}", self.number))
    }

    fn attributes(&self) -> Vec<String> {
        let ((first, last), number) = (self.names(), self.number);
        let domain = if self.flaw == Some(Flaw::OldMail) { "old.test" } else { "example.org" };
        vec![
            "objectClass: inetOrgPerson".into(),
            format!("uid: user{number}"),
            format!("givenName: {first}"),
            format!("sn: {last}"),
            format!("mail: user{number}@{domain}"),
            format!("telephoneNumber: +1 555 {number}"),
            format!("telephoneNumber: +44 20 {number}"),
            "l:: WsO8cmljaA==".into(),
        ]
    }

    /// The lines that the new directory should have for the user, sorted.
    pub fn migrated(&self) -> Vec<String> {
        let ((first, last), mut lines) = (self.names(), self.attributes());
        lines.push(format!("cn: {first} {last}"));
        lines.sort();
        lines
    }
}
