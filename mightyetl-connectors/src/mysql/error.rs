//! Sorts the driver's errors by what to do next.
//!
//! The server quotes row values in its messages, so a message is passed on whole only if its code is known to quote
//! nothing but names.

use std::fmt::Display;
use std::io::ErrorKind as IoKind;

use mightyetl_core::{Error, Result};
use mysql_async::{DriverError, IoError};

/// Turns a driver's error into ours, and says what was being done.
pub(crate) trait Doing<T> {
    fn doing(self, what: impl Display) -> Result<T>;
}

impl<T> Doing<T> for mysql_async::Result<T> {
    fn doing(self, what: impl Display) -> Result<T> {
        self.map_err(|error| classify(error).context(what))
    }
}

/// The server's number for an error.
pub(crate) fn code(error: &mysql_async::Error) -> Option<u16> {
    match error {
        mysql_async::Error::Server(error) => Some(error.code),
        _ => None,
    }
}

pub(crate) fn classify(error: mysql_async::Error) -> Error {
    match error {
        mysql_async::Error::Server(error) => refusal(error.code, &error.message),
        mysql_async::Error::Io(IoError::Io(error)) => {
            match error.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>()) {
                Some(tls) => tls_failure(tls),
                None if error.kind() == IoKind::PermissionDenied => {
                    Error::fatal(format!("cannot reach the server: {error}"))
                        .with_remedy("let this user open the socket")
                }
                None => Error::transient(format!("the connection to the server failed: {error}")),
            }
        }
        mysql_async::Error::Io(IoError::Tls(error)) => tls_failure(error),
        mysql_async::Error::Driver(error) => from_driver(error),
        other => Error::fatal(other),
    }
}

fn tls_failure(cause: impl Display) -> Error {
    Error::fatal(format!("TLS failed: {cause}"))
        .with_remedy("check ssl-mode and ssl-ca in the URL, and that its host is a name in the server's certificate")
}

fn from_driver(error: DriverError) -> Error {
    match error {
        DriverError::ConnectionClosed => Error::transient("the server closed the connection"),
        DriverError::PacketOutOfOrder | DriverError::UnexpectedPacket { .. } => {
            Error::transient("the server sent an unexpected packet")
        }
        DriverError::PacketTooLarge => Error::fatal("a row or statement is larger than the protocol's limit of 1 GiB")
            .with_remedy("leave the largest column out"),
        DriverError::NoClientSslFlagFromServer => Error::fatal("the server offers no TLS, which ssl-mode demands")
            .with_remedy("give the server a certificate, or lower ssl-mode in the URL"),
        DriverError::UnknownAuthPlugin { .. }
        | DriverError::CleartextPluginDisabled
        | DriverError::MysqlOldPasswordDisabled => Error::fatal(format!("cannot log in: {error}"))
            .with_remedy("use an account with caching_sha2_password or mysql_native_password"),
        other => Error::fatal(other),
    }
}

/// The error for a code and message of the server, whether they came as an error or as a warning.
pub(crate) fn refusal(code: u16, message: &str) -> Error {
    if let Some(cause) = bad_value(code) {
        return rejection(code, cause, message);
    }
    let whole = format!("{message} (MySQL error {code})");
    let fatal = |remedy: &str| Error::fatal(&whole).with_remedy(remedy);
    match code {
        // Too many connections, a shutdown, the network, a lock, a kill, a time limit, or a table changed meanwhile.
        1040..=1043
        | 1053
        | 1152
        | 1154..=1161
        | 1180
        | 1203
        | 1205
        | 1213
        | 1226
        | 1317
        | 1412
        | 1615
        | 1927
        | 1969
        | 3024
        | 3032
        | 3101
        | 3169
        | 3572
        | 4031
        | 1020
        | 1047 => Error::transient(whole),
        // A full disk, or a server that a failover has made read-only.
        1021 | 1114 | 1836 => Error::transient(whole),
        1290 if message.contains("read-only") => Error::transient(whole),
        1045 | 1698 | 1130 | 1820 | 1862 | 3118 | 4151 => {
            fatal("check the user and password in the URL, and the account")
        }
        1044 | 1142 | 1143 | 1227 | 1370 => fatal("grant the user that privilege"),
        1049 => fatal("create the database, or correct its name in the URL"),
        1129 => fatal("unblock this host on the server"),
        3159 => fatal("remove ssl-mode=DISABLED from the URL"),
        1153 | 1301 => fatal("raise max_allowed_packet on the server"),
        1197 => fatal("raise max_binlog_cache_size on the server"),
        1148 | 3948 | 4166 => fatal("run SET GLOBAL local_infile = ON"),
        // These quote only names of tables, columns, keys, variables and log files.
        1005
        | 1007
        | 1008
        | 1050..=1052
        | 1054
        | 1059..=1061
        | 1063
        | 1067..=1075
        | 1091
        | 1101..=1103
        | 1109
        | 1115
        | 1118
        | 1146
        | 1166
        | 1170
        | 1176
        | 1193
        | 1235
        | 1236
        | 1238
        | 1273
        | 1286
        | 1305
        | 1347
        | 1356
        | 1553
        | 1822
        | 1824
        | 1826
        | 1828..=1830
        | 3105
        | 3152
        | 3730
        | 3780
        | 3822 => Error::fatal(whole),
        _ => Error::fatal(format!("{} (MySQL error {code})", without_quotations(message))),
    }
}

/// What is wrong with a record, for the codes that one record can cause.
fn bad_value(code: u16) -> Option<&'static str> {
    Some(match code {
        1048 | 1263 => "the column cannot be NULL",
        1364 => "the column has no value and no default",
        1022 | 1062 | 1586 | 1859 => "another row has the same value in a unique key",
        1264 | 1690 => "the number is out of the column's range",
        1265 => "the column cannot hold the value unchanged",
        1406 => "the value is too long for the column",
        1292 | 1367 | 1411 | 1525 => "the value is not valid for the column's type",
        1300 | 1366 | 1977 | 3854 | 3988 => "the value does not suit the column's type or character set",
        1416 | 3037 | 3643 => "the value is not a geometry that the column can hold",
        3140 | 3141 | 3157 => "the value is not JSON that the server accepts",
        1216 | 1452 => "the row refers to one that does not exist",
        1217 | 1451 => "another row still refers to this one",
        3819 | 4025 => "the row breaks a check constraint",
        1526 => "the table has no partition for the row",
        1644 => "a trigger refused the row",
        _ => return None,
    })
}

fn rejection(code: u16, cause: &str, message: &str) -> Error {
    // The value comes first in a message, so the last mention is the server's own.
    let after = |words: &str| message.rsplit_once(words).and_then(|(_, rest)| quoted_name(rest));
    let rule = match code {
        1062 | 1586 => after(" for key "),
        1451 | 1452 | 4025 => after("CONSTRAINT "),
        3819 => after("constraint "),
        _ => None,
    };
    let column = match code {
        1048 => after("Column "),
        1364 => after("Field "),
        1263..=1265 | 1292 | 1366 | 1406 if message.contains(" at row ") => after(" column "),
        _ => None,
    };
    let rule = rule.map(|rule| format!(": {rule}")).unwrap_or_default();
    let error = Error::record(format!("{cause}{rule} (MySQL error {code})"))
        .with_remedy("correct the row, convert it in a step, or change the target's table");
    column.into_iter().fold(error, Error::in_column)
}

/// The name in `'name'`, or the last of `` `database`.`table`.`name` ``.
fn quoted_name(text: &str) -> Option<&str> {
    let (name, rest) = text.get(1..)?.split_once(text.chars().next().filter(|c| ['\'', '`'].contains(c))?)?;
    rest.strip_prefix('.').and_then(quoted_name).or(Some(name))
}

/// Cuts at the first quote, since a long message loses its closing one.
fn without_quotations(message: &str) -> String {
    const QUOTES: [char; 2] = ['\'', '"'];
    let opens = |&(at, _): &(usize, &str)| !message[..at].ends_with(char::is_alphabetic);
    match message.match_indices(QUOTES).find(opens) {
        Some((first, _)) => format!("{}'...'", &message[..first]),
        None => message.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use mightyetl_core::ErrorKind;

    use super::*;

    #[test]
    fn no_message_shows_a_value() {
        for (code, message, kind, shown) in [
            (1062, "Duplicate entry 'secret' for key 'x' for key 't.email'", ErrorKind::Record, "t.email"),
            (1366, "Incorrect integer value: 'secret' for column `d`.`t`.`n` at row 1", ErrorKind::Record, "column n"),
            (1292, "Truncated incorrect DOUBLE value: ' column 'secret''", ErrorKind::Record, "1292"),
            (1406, "Data too long for column 'name' at row 7", ErrorKind::Record, "column name"),
            (1064, "You can't say that near 'it's secret", ErrorKind::Fatal, "You can't say that near '...'"),
            (1213, "Deadlock found", ErrorKind::Transient, "Deadlock"),
        ] {
            let error = refusal(code, message);
            let text = error.to_string();
            assert!(error.kind() == kind && text.contains(shown) && !text.contains("secret"), "{text}");
        }
    }
}
