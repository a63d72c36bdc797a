//! Sequences, whose state the log does not carry.

use std::collections::BTreeMap;

use mightyetl_core::{Error, Result};
use serde::Deserialize;

use super::PgRows;
use crate::error::from_sql;
use crate::sql::{ident, literal, select, select_one};

/// What numbers an identity column, or any column whose default calls it.
#[derive(Deserialize)]
struct Sequence {
    column: String,
    name: String,
    step: i128,
    min: i128,
    max: i128,
}

#[derive(Deserialize)]
struct Next {
    next: Option<i128>,
}

impl PgRows<'_> {
    async fn sequences(&self) -> Result<Vec<Sequence>> {
        let query = format!(
            "SELECT a.attname AS column, s.seqrelid::regclass::text AS name, s.seqincrement AS step,
                s.seqmin AS min, s.seqmax AS max
            FROM pg_attribute a, LATERAL (
                SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND refclassid = classid
                    AND refobjid = a.attrelid AND refobjsubid = a.attnum AND deptype = 'i'
                UNION
                SELECT d.refobjid FROM pg_attrdef f JOIN pg_depend d ON d.objid = f.oid
                WHERE f.adrelid = a.attrelid AND f.adnum = a.attnum AND d.classid = 'pg_attrdef'::regclass
                    AND d.refclassid = 'pg_class'::regclass) used (oid)
            JOIN pg_sequence s ON s.seqrelid = used.oid
            WHERE a.attrelid = {} ORDER BY 1, 2",
            self.stored.oid
        );
        let mut sequences: Vec<Sequence> = select(self.client, &query).await?;
        sequences.retain(|sequence| self.stored.fields.iter().any(|field| field.name == sequence.column));
        Ok(sequences)
    }

    async fn next(&self, sequence: &Sequence) -> Result<Option<i128>> {
        let Sequence { name, step, .. } = sequence;
        let query = format!("SELECT last_value::numeric + is_called::int * ({step})::numeric AS next FROM {name}");
        Ok(select_one::<Next>(self.client, &query).await?.next)
    }

    pub(super) async fn next_numbers(&self) -> Result<BTreeMap<String, i128>> {
        let mut numbers = BTreeMap::new();
        for sequence in self.sequences().await? {
            numbers.extend(self.next(&sequence).await?.map(|next| (sequence.column, next)));
        }
        Ok(numbers)
    }

    /// Never moves a sequence back, as several columns may share it.
    pub(super) async fn advance(&self, column: &str, wanted: i128) -> Result<i128> {
        let sequence = self.sequences().await?.into_iter().find(|sequence| sequence.column == column);
        let sequence = sequence.ok_or_else(|| {
            Error::fatal("a sequence numbers the column in the source, and none does in the target")
                .with_remedy("make it an identity column, or give it a default that calls nextval")
        })?;
        let Sequence { ref name, step, min, max, .. } = sequence;
        let mut candidates = vec![self.next(&sequence).await?];
        if self.stored.fields.iter().any(|field| field.name == column && field.is_number()) {
            let furthest = format!("{}({})::numeric", if step > 0 { "max" } else { "min" }, ident(column));
            let query = format!("SELECT trunc({furthest}) + ({step}) AS next FROM {}", self.from());
            candidates.push(select_one::<Next>(self.client, &query).await?.next);
        }
        let next = candidates.into_iter().flatten().fold(wanted, if step > 0 { i128::max } else { i128::min });
        // A sequence that is used up has no next number to be set to.
        let (value, is_called) = if (min..=max).contains(&next) { (next, false) } else { (next - step, true) };
        let set = format!("SELECT setval({}, '{value}', {is_called})", literal(name));
        self.client.batch_execute(&set).await.map_err(from_sql)?;
        Ok(next)
    }
}
