//! Global transaction identifiers, and the sets of them that say how far a log has been read.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::str::FromStr;

use mightyetl_core::{Error, Result};
use mysql_async::Sid;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Gtid {
    /// `source` is a server's UUID. Most tags are empty.
    MySql {
        source: u128,
        tag: String,
        number: u64,
    },
    MariaDb {
        domain: u32,
        server: u32,
        sequence: u64,
    },
}

impl fmt::Display for Gtid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MySql { source, tag, number } if tag.is_empty() => write!(f, "{}:{number}", Uuid(*source)),
            Self::MySql { source, tag, number } => write!(f, "{}:{tag}:{number}", Uuid(*source)),
            Self::MariaDb { domain, server, sequence } => write!(f, "{domain}-{server}-{sequence}"),
        }
    }
}

pub(super) struct Uuid(pub(super) u128);

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d] = [(96, 32), (80, 16), (64, 16), (48, 16)].map(|(at, bits)| self.0 >> at & ((1 << bits) - 1));
        write!(f, "{a:08x}-{b:04x}-{c:04x}-{d:04x}-{:012x}", self.0 & ((1 << 48) - 1))
    }
}

/// The transactions that have been read. Its text is that of `@@gtid_executed` or of `@@gtid_binlog_pos`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct GtidSet {
    /// MySQL: for each source and tag, the first and last number of each run. Runs are in order and do not touch.
    runs: BTreeMap<(u128, String), Vec<(u64, u64)>>,
    /// MariaDB: for each domain, the server and sequence number of its last transaction.
    domains: BTreeMap<u32, (u32, u64)>,
}

impl GtidSet {
    /// Adds the transaction that the log has next.
    pub(crate) fn add(&mut self, gtid: &Gtid) {
        match *gtid {
            Gtid::MySql { source, ref tag, number } => self.add_run(source, tag, number, number),
            Gtid::MariaDb { domain, server, sequence } => _ = self.domains.insert(domain, (server, sequence)),
        }
    }

    fn add_run(&mut self, source: u128, tag: &str, first: u64, last: u64) {
        // Nearly every transaction only lengthens the last run of an untagged source.
        let untagged = self.runs.iter_mut().find(|(key, _)| key.0 == source && key.1.is_empty() && tag.is_empty());
        if let Some(run) =
            untagged.and_then(|(_, runs)| runs.last_mut()).filter(|run| run.1.checked_add(1) == Some(first))
        {
            return run.1 = last;
        }
        let runs = self.runs.entry((source, tag.into())).or_default();
        let from = runs.partition_point(|run| run.1.saturating_add(1) < first);
        let to = runs.partition_point(|run| run.0 <= last.saturating_add(1));
        let joined = runs[from..to].iter().fold((first, last), |all, run| (all.0.min(run.0), all.1.max(run.1)));
        runs.splice(from..to, [joined]);
    }

    /// Whether it has every transaction of `other`.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        other.runs.iter().all(|(key, runs)| runs.iter().all(|&run| self.has_run(key, run)))
            && other.domains.iter().all(|(&domain, &(_, sequence))| self.has_reached(domain, sequence))
    }

    fn has_run(&self, key: &(u128, String), (first, last): (u64, u64)) -> bool {
        self.runs.get(key).is_some_and(|runs| runs.iter().any(|run| run.0 <= first && last <= run.1))
    }

    fn has_reached(&self, domain: u32, sequence: u64) -> bool {
        self.domains.get(&domain).is_some_and(|last| last.1 >= sequence)
    }

    /// How many transactions it has. A MariaDB domain counts as many as its sequence number says.
    pub(crate) fn count(&self) -> u64 {
        let runs = self.runs.values().flatten().map(|(first, last)| (last - first).saturating_add(1));
        runs.chain(self.domains.values().map(|last| last.1)).fold(0, u64::saturating_add)
    }

    /// The form in which MySQL is asked for all other transactions.
    pub(crate) fn sids(&self) -> Result<Vec<Sid<'static>>> {
        let sid = |((source, tag), runs): (&(u128, String), &Vec<_>)| {
            format!("{}{}", Uuid(*source), tagged(tag, runs)).parse().map_err(|_| invalid())
        };
        self.runs.iter().map(sid).collect()
    }

    fn add_text(&mut self, text: &str) -> Option<()> {
        let Some((source, items)) = text.split_once(':') else {
            let [domain, server, sequence] = text.split('-').collect::<Vec<_>>()[..] else { return None };
            self.domains.insert(domain.parse().ok()?, (server.parse().ok()?, sequence.parse().ok()?));
            return Some(());
        };
        let source = Some(source.replace('-', "")).filter(|digits| digits.len() == 32)?;
        let (source, mut tag) = (u128::from_str_radix(&source, 16).ok()?, String::new());
        for item in items.split(':') {
            if item.starts_with(|first: char| first.is_ascii_digit()) {
                let (first, last) = item.split_once('-').unwrap_or((item, item));
                let (first, last) = (first.parse().ok()?, last.parse().ok()?);
                (0 < first && first <= last && last < 1 << 63).then(|| self.add_run(source, &tag, first, last))?;
            } else {
                let valid = !item.is_empty() && item.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
                tag = valid.then(|| item.to_ascii_lowercase())?;
            }
        }
        Some(())
    }
}

/// `:tag:1-5:7`.
fn tagged(tag: &str, runs: &[(u64, u64)]) -> String {
    let mut text = if tag.is_empty() { String::new() } else { format!(":{tag}") };
    for (first, last) in runs {
        _ = if first == last { write!(text, ":{first}") } else { write!(text, ":{first}-{last}") };
    }
    text
}

fn invalid() -> Error {
    Error::fatal("a set of GTIDs is malformed")
}

impl fmt::Display for GtidSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut separator, mut previous) = ("", None);
        for ((source, tag), runs) in &self.runs {
            if previous.replace(source) != Some(source) {
                write!(f, "{}{}", std::mem::replace(&mut separator, ","), Uuid(*source))?;
            }
            f.write_str(&tagged(tag, runs))?;
        }
        for (domain, (server, sequence)) in &self.domains {
            write!(f, "{}{domain}-{server}-{sequence}", std::mem::replace(&mut separator, ","))?;
        }
        Ok(())
    }
}

impl FromStr for GtidSet {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut set = Self::default();
        let mut parts = text.split(',').map(str::trim).filter(|part| !part.is_empty());
        parts.try_for_each(|part| set.add_text(part)).ok_or_else(invalid)?;
        Ok(set)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const A: &str = "0e11fa47-71ca-11e1-9e33-c80aa9429562";
    const B: &str = "fe11fa47-01ca-01e1-0e33-080aa9429562";

    fn set(text: &str) -> GtidSet {
        text.parse().unwrap()
    }

    #[test]
    fn a_mysql_set_has_sources_gaps_and_tags() {
        let read = set(&format!("{}:7:1-3:4:Night:2-3,\n{A}:night:1,{B}:9", B.to_uppercase()));
        assert_eq!(read.to_string(), format!("{A}:night:1,{B}:1-4:7:9:night:2-3"));
        assert_eq!((read.count(), read.sids().unwrap().len()), (9, 3));
        assert!(read.covers(&set(&format!("{B}:2-4:night:3"))) && read.covers(&set("")));
        assert!(!read.covers(&set(&format!("{B}:4-7"))) && !read.covers(&set(&format!("{A}:1"))));
    }

    #[test]
    fn a_mariadb_domain_has_one_position_whichever_server_wrote_it() {
        let mut read = set("1-2-30,0-1-5");
        let next = Gtid::MariaDb { domain: 0, server: 9, sequence: 6 };
        assert!(!read.covers(&set("0-9-6")));
        read.add(&next);
        assert!(read.covers(&set("0-9-6")) && read.covers(&set("0-1-5")) && !read.covers(&set("2-1-1")));
        assert_eq!((read.to_string().as_str(), read.count()), ("0-9-6,1-2-30", 36));
    }

    #[test]
    fn a_malformed_set_is_an_error() {
        for text in ["x", "1-2", "1-2-3-4", "ab:1", A, &format!("{A}:"), &format!("{A}:5-1"), &format!("{A}:a'b:1")] {
            assert!(text.parse::<GtidSet>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_set_has_just_what_was_added_in_any_order() {
        let mut random = fastrand::Rng::with_seed(7);
        let gtid = |number| Gtid::MySql { source: 1, tag: String::new(), number };
        let (mut read, mut model) = (GtidSet::default(), BTreeSet::new());
        for number in std::iter::repeat_with(|| random.u64(1..60)).take(300) {
            read.add(&gtid(number));
            model.insert(number);
            assert!(
                (1..60).all(|number| read.has_run(&(1, String::new()), (number, number)) == model.contains(&number))
            );
            assert_eq!((read.count(), &set(&read.to_string())), (model.len() as u64, &read));
        }
    }
}
