//! New entries, many to a transaction (RFC 5805), which a server syncs to its disk once and not for each.
//!
//! One entry that fails takes the others with it, so transactions grow while they succeed and shrink when they fail.

use mightyetl_core::Result;

use crate::ldap::client::{Connection, Request, Server, code};

/// While one transaction commits, the next is sent.
const CONNECTIONS: usize = 2;
/// Fewer entries go by themselves.
pub(super) const FEWEST: usize = 4;
/// OpenLDAP hangs up on a client with over 1,000 pending requests.
const MOST: usize = 800;

/// What became of an entry in a transaction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Added,
    /// It was rolled back because of another.
    Undone,
    /// It has to be sent by itself, to learn what is wrong with it.
    Suspect,
}

pub(super) struct Transactions {
    /// A connection has one transaction at a time.
    pub(super) idle: Vec<Connection>,
    /// How many entries the next one takes. Zero if there are to be none.
    size: usize,
}

impl Transactions {
    pub(super) async fn open(server: &Server, enabled: bool) -> Result<Self> {
        let mut idle = Vec::new();
        while enabled && idle.len() < CONNECTIONS {
            idle.push(server.connect().await?);
        }
        Ok(Self { idle, size: if enabled { 64 } else { 0 } })
    }

    /// How many entries to put in the next one, if they are worth it.
    pub(super) fn size(&self) -> Option<usize> {
        Some(self.size).filter(|&size| size >= FEWEST)
    }

    /// Learns from a transaction, or from an entry that was sent by itself.
    pub(super) fn learn(&mut self, entries: usize, succeeded: bool) {
        if self.size > 0 {
            self.size = if succeeded { self.size + entries.div_ceil(2) } else { self.size / 2 }.clamp(1, MOST);
        }
    }

    pub(super) fn give_up(&mut self) {
        self.size = 0;
    }
}

/// The fate of each add, or `None` if the server will not start a transaction.
pub(super) async fn run(connection: &Connection, adds: Vec<Request>) -> Result<Option<Vec<Fate>>> {
    let started = connection.call(Request::start_transaction()).await?;
    if started.code != code::SUCCESS {
        return Ok(None);
    }
    let calls: Vec<_> = adds.into_iter().map(|add| connection.call(add.in_transaction(&started.value))).collect();
    let mut accepted = Vec::new();
    for call in calls {
        let reply = call.await?;
        accepted.push((reply.code == code::SUCCESS).then_some(reply.id));
    }
    let ended = connection.call(Request::commit(&started.value)).await?;
    let culprit = ended.culprit().filter(|&id| accepted.contains(&Some(id)));
    let fate = |id: Option<u32>| match id {
        Some(_) if ended.code == code::SUCCESS => Fate::Added,
        Some(_) if culprit.is_some() && id != culprit => Fate::Undone,
        _ => Fate::Suspect,
    };
    Ok(Some(accepted.into_iter().map(fate).collect()))
}
