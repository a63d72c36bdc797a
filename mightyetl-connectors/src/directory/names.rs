//! What an attribute's name tells.

/// Their values are bytes even where those happen to be UTF-8, as one GUID in some thousands is.
const BINARY: &[&str] = &[
    "audio",
    "authorityRevocationList",
    "cACertificate",
    "certificateRevocationList",
    "crossCertificatePair",
    "jpegPhoto",
    "logonHours",
    "mS-DS-ConsistencyGuid",
    "msExchMailboxGuid",
    "nTSecurityDescriptor",
    "objectGUID",
    "objectSid",
    "photo",
    "sIDHistory",
    "thumbnailPhoto",
    "tokenGroups",
    "userCertificate",
    "userPKCS12",
    "userSMIMECertificate",
];

/// Whether it is a name or an OID, with any options. Servers allow an underscore, and Active Directory `;range=0-*`.
pub(super) fn is_attribute(name: &str) -> bool {
    let is_word = |word: &str, more: &[u8]| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric())
            && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || more.contains(&byte))
    };
    let mut words = name.split(';');
    words.next().is_some_and(|word| is_word(word, b"-._")) && words.all(|option| is_word(option, b"-._=*"))
}

/// Whether LDIF gives the name a meaning of its own.
pub(super) fn is_reserved(name: &str) -> bool {
    is_among(name, &[super::DN, "changetype"])
}

pub(super) fn is_binary(name: &str) -> bool {
    let mut words = name.split(';');
    words.next().is_some_and(|word| is_among(word, BINARY)) || words.any(|option| is_among(option, &["binary"]))
}

/// A group must have a member, so one without any has the empty DN.
pub(super) fn needs_empty_value(name: &str) -> bool {
    is_among(name, &["member", "uniqueMember"])
}

/// The one spelling of names that differ in case or in the order of their options.
pub(super) fn normal(name: &str, out: &mut String) {
    out.clear();
    out.push_str(name);
    out.make_ascii_lowercase();
    if out.bytes().filter(|&byte| byte == b';').count() > 1 {
        let mut words: Vec<_> = out.split(';').collect();
        words[1..].sort_unstable();
        *out = words.join(";");
    }
}

fn is_among(name: &str, names: &[&str]) -> bool {
    names.iter().any(|known| known.eq_ignore_ascii_case(name))
}
