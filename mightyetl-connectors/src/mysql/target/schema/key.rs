//! Follows a change of a table's key.
//!
//! Rows from before the change need not suit the new key: some are deleted just before it, and a new key column is
//! empty until the table is copied again. The old key then goes at once, and the new one waits for a commit. Plain
//! indexes stand in for both.

use mightyetl_core::Result;
use mightyetl_core::apply::refusal;

use super::columns::Wanted;
use super::evolve::Evolution;
use super::{Tables, alter, indexes};
use crate::mysql::catalog::{Definition, IndexDefinition};
use crate::mysql::sql::ident;

const STAND_INS: [&str; 2] = ["_mightyetl_old_key", "_mightyetl_new_key"];

impl Evolution<'_> {
    pub(super) async fn change_key(&mut self, wanted: &[Wanted], key: &[String], follows_rows: bool) -> Result<()> {
        let (old, new) = (index(&self.existing, "PRIMARY").cloned(), indexes::primary(self.table, wanted));
        let parts = || old.iter().flat_map(|index| &index.parts);
        let has: Vec<_> = parts().filter_map(|part| part.column.clone()).collect();
        (self.record.due_key, self.record.lacks_key) = (None, false);
        if has == key {
            return Ok(());
        }
        let mut actions = Vec::from_iter(old.as_ref().map(|_| "DROP PRIMARY KEY".to_owned()));

        let fields = &self.existing.columns;
        let is_filled = fields.iter().all(|field| !field.nullable || !key.contains(&field.name));
        let only_grows = old.is_some() && has.iter().all(|name| key.contains(name)) && is_filled;
        let has_all_rows =
            !follows_rows && !self.session.is_in_the_way(self.name) && self.session.check_whole().is_ok();
        if only_grows || has_all_rows {
            let numbered = fields.iter().find(|field| field.auto_increment && has.first() == Some(&field.name));
            let mut swap = actions.clone();
            swap.extend(new.iter().map(|new| format!("ADD {new}")));
            swap.extend(numbered.map(|field| format!("ADD INDEX ({})", ident(&field.name))));
            match self.run(&alter(self.name, swap.join(", "))).await {
                Err(error) if !error.is_transient() => {}
                done => return done,
            }
        }

        let prefix = |length: Option<u32>| length.map(|length| format!("({length})")).unwrap_or_default();
        let old_parts: Vec<_> =
            has.iter().zip(parts()).map(|(name, part)| ident(name) + &prefix(part.prefix)).collect();
        let old_parts = old.as_ref().map(|_| format!("({})", old_parts.join(", ")));
        let new_parts = new.as_deref().and_then(|new| new.strip_prefix("PRIMARY KEY "));
        for (name, parts) in STAND_INS.into_iter().zip([old_parts.as_deref(), new_parts]) {
            let lacking = parts.filter(|_| index(&self.existing, name).is_none());
            actions.extend(lacking.map(|parts| format!("ADD INDEX {name} {parts}")));
        }
        (self.record.lacks_key, self.record.due_key) = (new.is_some(), new);
        if actions.is_empty() {
            return Ok(());
        }
        let statement = alter(self.name, actions.join(", "));
        self.run(&statement).await.map_err(|error| match error.is_transient() {
            true => error,
            false => refusal(&format!("the table's key changed in the source: {}", error.cause()), &[statement]),
        })
    }
}

impl Tables {
    /// Builds a key that has waited. Returns whether the table has it now.
    pub(super) async fn add_key(
        &mut self,
        name: &str,
        existing: &Definition,
        key: &str,
        columns: &[Wanted],
    ) -> Result<bool> {
        if index(existing, "PRIMARY").is_none()
            && let Err(error) = self.attempt(&alter(name, format!("ADD {key}"))).await?
        {
            tracing::warn!("{name} is left without its new key until it is copied again: {}", error.cause());
            return Ok(false);
        }
        // A column cannot number rows before it has an index.
        if let Some(numbered) = columns.iter().find(|column| column.is_numbered())
            && !existing.columns.iter().any(|field| field.auto_increment)
        {
            self.redefine(name, &numbered.name, &numbered.definition()).await?;
        }
        for stand_in in STAND_INS.into_iter().filter(|name| index(existing, name).is_some()) {
            // An AUTO_INCREMENT may need it.
            _ = self.attempt(&alter(name, format!("DROP INDEX {stand_in}"))).await?;
        }
        Ok(true)
    }
}

fn index<'d>(table: &'d Definition, name: &str) -> Option<&'d IndexDefinition> {
    table.indexes.iter().find(|index| index.name == name)
}
