//! Lets several instances of a pipeline copy into one target, by that target's own locks and transactions.
//!
//! The active instance leads: it alone plans, prepares the tables and moves every lane but those of the ranges. Others
//! join it as partners. Whoever reads a range holds a lock on its lane, in the very session that commits the range's
//! rows with its position. The lock thus ends only after that session's last commit has landed or failed, and the next
//! holder, which reads the position afresh, goes on from the right row.
//!
//! A partner trusts the plans that it read when it joined. So partners exist only while the leader holds its door
//! open, and the leader ends their sessions before anything else happens to the tables. A partner takes its seat before
//! it looks at the door, and the leader shuts the door before it looks at the seats, so none slips through.

use std::sync::Arc;

use async_trait::async_trait;

use crate::{Batch, Checkpoint, Context, Feed, Lane, Offset, Result, Table};

/// Tells a standby that joining is worth a try. Each invitation has a higher offset. Only the door decides.
pub(crate) const INVITATION_LANE: &str = "copy:invitation";

/// A target that several instances can [copy](super) into at once.
///
/// It stores each lane apart, and a commit writes only the lanes that moved. [`open`](crate::Target::open) and
/// [`remove`](crate::Target::remove) end every partner's session before they read the checkpoint. Every lock here
/// belongs to the session that writes. Calls come between writes, and commit nothing.
#[async_trait]
pub trait SharedTarget: Send {
    /// Does to a table all that it would before its first copied row.
    async fn admit(&mut self, table: &Arc<Table>) -> Result<()>;

    /// Opens the door to partners, by taking a lock.
    async fn invite(&mut self) -> Result<()>;

    /// Shuts the door if it is open, and then ends every partner's session and waits until they are gone.
    async fn dismiss(&mut self) -> Result<()>;

    /// Opens as a partner. It takes a lock by which the leader finds it, then looks at the door, and if that is open
    /// reads the checkpoint.
    ///
    /// A partner gets only copied rows. It commits them with their lanes and nothing else, and fails at a table that
    /// is not as [`admit`](Self::admit) would leave it.
    async fn join(&mut self, pipeline: &Context) -> Result<Option<Checkpoint>>;

    /// Locks a lane, unless another session has. Returns whether it did.
    async fn claim(&mut self, lane: &Lane) -> Result<bool>;

    /// Unlocks a lane that it has claimed.
    async fn release(&mut self, lane: &Lane) -> Result<()>;

    /// These lanes, as any session has committed them by now.
    async fn positions(&mut self, lanes: &[Lane]) -> Result<Checkpoint>;
}

/// Has the target ready these tables of the source, and then let partners in.
pub(super) async fn invite(tables: &[Arc<Table>], time_us: i64, out: &Feed) -> Result<()> {
    // A wipe comes first, and a request does not queue.
    out.flush().await?;
    for table in out.destinations(tables).await? {
        out.ask(|target| Box::pin(async move { target.admit(&table).await })).await;
    }
    let earlier = out.durable().borrow().furthest(INVITATION_LANE).map_or(0, |earlier| earlier.offset.0);
    let mut batch = Batch::new(INVITATION_LANE);
    batch.mark(INVITATION_LANE, Offset::from((earlier + 1).max(time_us.unsigned_abs())));
    out.send(batch).await?;
    out.flush().await?;
    out.ask(|target| target.invite()).await;
    Ok(())
}

/// Ends the partners' part.
pub(super) async fn close(out: &Feed) -> Result<()> {
    out.ask(|target| target.dismiss()).await;
    let mut batch = Batch::new(INVITATION_LANE);
    batch.forget(INVITATION_LANE);
    out.send(batch).await?;
    out.flush().await
}
