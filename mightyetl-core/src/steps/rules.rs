//! Rules for the values of named columns, as a step and for batches.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use async_trait::async_trait;
use serde::Deserialize;

use super::edit::Edit;
use crate::structure::Structure;
use crate::{Batch, Cell, Change, Error, Op, Output, Result, Table, Transform};

/// Changes the case of columns, rounds them, or runs your own functions on them.
///
/// The same rules serve as a step of a pipeline and in an [`Admission`](crate::admission::Admission). Names match in
/// any case, rules for one column run in the order given, and NULL and unchanged cells are left alone.
///
/// A record of a batch need not have a rule's column. A table must, so that a misspelt name cannot let values through.
///
/// ```
/// use mightyetl_core::Rules;
///
/// let rules = Rules::new().upper("name").round("amount", 2).rule("phone", |phone| Ok(phone.replace(' ', "")));
/// ```
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "Options")]
#[must_use]
pub struct Rules {
    table: Option<String>,
    rules: Vec<Rule>,
    plans: Plans,
}

#[derive(Clone, Debug)]
struct Rule {
    column: String,
    upper_column: String,
    edit: Edit,
}

impl Rules {
    /// No rules.
    pub fn new() -> Self {
        Self::default()
    }

    /// What a batch gets by default: `name` in upper case, `email` in lower case and `amount` to two places.
    pub fn standard() -> Self {
        Self::new().upper("name").lower("email").round("amount", 2)
    }

    /// Applies the rules only to `schema.table`, or to the tables with this name in any schema. Case matters.
    pub fn table(self, table: impl Into<String>) -> Self {
        Self { table: Some(table.into()), ..self }
    }

    /// Turns a column into upper case, by Unicode's full mapping: `ß` becomes `SS`.
    pub fn upper(self, column: impl Into<String>) -> Self {
        self.with(column.into(), Edit::Upper)
    }

    /// Turns a column into lower case, by Unicode's full mapping.
    pub fn lower(self, column: impl Into<String>) -> Self {
        self.with(column.into(), Edit::Lower)
    }

    /// Rounds a column to exactly this many places, in decimal, with ties away from zero.
    ///
    /// A numeric column may hold numbers of any size, and becomes a [`Type::Decimal`](crate::Type::Decimal). Text has
    /// to be a number of at most 38 digits, with a scale from -18 to 18.
    pub fn round(self, column: impl Into<String>, places: u8) -> Self {
        self.with(column.into(), Edit::RoundText(places))
    }

    /// Replaces each value of a column with what `rule` makes of it, which has to fit the column's type.
    ///
    /// To refuse a value, return an [`Error::record`] that does not repeat it. On a key column, different values have
    /// to stay different.
    pub fn rule(
        self,
        column: impl Into<String>,
        rule: impl Fn(&str) -> Result<String> + Send + Sync + 'static,
    ) -> Self {
        self.with(column.into(), Edit::Own(Arc::new(rule)))
    }

    /// The step, if it has any rule.
    pub fn checked(self) -> Result<Self> {
        match self.rules.is_empty() {
            true => Err(Error::config("the step has no rules").with_remedy("set `upper`, `lower` or `round`")),
            false => Ok(self),
        }
    }

    fn with(mut self, column: String, edit: Edit) -> Self {
        self.rules.push(Rule { upper_column: column.to_uppercase(), column, edit });
        Self { plans: Plans::default(), ..self }
    }

    /// The index of the first rule for a name in upper case.
    #[inline]
    pub(crate) fn first_for(&self, upper_column: &str) -> Option<usize> {
        self.rules.iter().position(|rule| rule.upper_column == upper_column)
    }

    /// The column of the rule at `first`, and its edits from there on.
    #[inline]
    pub(crate) fn starting_at(&self, first: usize) -> (&str, impl Iterator<Item = &Edit>) {
        let (first, later) = (&self.rules[first], &self.rules[first + 1..]);
        let later = later.iter().filter(|rule| rule.upper_column == first.upper_column);
        (&first.column, [first].into_iter().chain(later).map(|rule| &rule.edit))
    }

    fn applies_to(&self, change: Change<'_>) -> bool {
        // These have no columns of a source table.
        !matches!(change.op(), Op::Drop | Op::Message | Op::Publish)
            && !self.rules.is_empty()
            && self.table.as_deref().is_none_or(|table| super::names_table(table, &change.table().name))
    }

    fn plan(&self, source: &Arc<Table>) -> Result<Arc<Plan>> {
        let mut plans = self.plans.0.lock().unwrap_or_else(PoisonError::into_inner);
        let address = Arc::as_ptr(source).addr();
        if let Some(plan) = plans.get(&address) {
            return Ok(plan.clone());
        }
        if plans.len() == plans.capacity() {
            plans.retain(|_, plan| plan.source.strong_count() > 0);
        }
        let plan = Arc::new(Plan::new(source, &self.rules)?);
        plans.insert(address, plan.clone());
        Ok(plan)
    }
}

#[async_trait]
impl Transform for Rules {
    async fn apply(&self, input: &Batch, out: &mut Output) -> Result<()> {
        let (mut latest, mut edited) = (None::<Arc<Plan>>, Edited::default());
        for change in input {
            if !self.applies_to(change) {
                out.keep(change)?;
                continue;
            }
            let place = |error: Error| error.in_table(&change.table().name).at(change.offset());
            let plan = match &mut latest {
                Some(plan) if plan.source.as_ptr() == Arc::as_ptr(change.table()) => plan,
                other => other.insert(self.plan(change.table()).map_err(place)?),
            };
            plan.apply(change, &mut edited, out).map_err(place)?;
        }
        Ok(())
    }
}

/// The plans by the address of their source table. They outlive a batch because targets tell versions of a table
/// apart by address too.
#[derive(Default)]
struct Plans(Mutex<HashMap<usize, Arc<Plan>>>);

impl Clone for Plans {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl fmt::Debug for Plans {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

/// What the rules do to one version of a table.
struct Plan {
    /// Keeps any other table from getting the same address.
    source: Weak<Table>,
    result: Arc<Table>,
    /// By the index of their column.
    edits: BTreeMap<usize, Vec<Edit>>,
}

/// The new values of one change, each with the index of its cell and its end in `text`.
#[derive(Default)]
struct Edited {
    text: String,
    ends: Vec<(usize, usize)>,
    scratch: String,
}

impl Plan {
    fn new(source: &Arc<Table>, rules: &[Rule]) -> Result<Self> {
        let (mut result, mut edits) = (Table::clone(source), BTreeMap::<_, Vec<_>>::new());
        for rule in rules {
            let (index, edit) = rule.fit(&mut result).map_err(|error| error.in_column(&rule.column))?;
            edits.entry(index).or_default().push(edit);
        }
        // Edited values may break a constraint or a unique index, and a generated column may no longer compute.
        let Structure { types, indexes, .. } = &*source.structure;
        let indexes = indexes.iter().filter(|index| !index.unique).cloned().collect();
        result.structure = Arc::new(Structure { types: types.clone(), indexes, ..Structure::default() });
        Ok(Self { source: Arc::downgrade(source), result: Arc::new(result), edits })
    }

    fn apply(&self, change: Change<'_>, edited: &mut Edited, out: &mut Output) -> Result<()> {
        let (rows, columns) = (change.before().into_iter().chain(change.after()), &self.result.columns);
        let Edited { text, ends, scratch } = edited;
        text.clear();
        ends.clear();
        for (nth, row) in rows.clone().enumerate() {
            for (&index, edits) in &self.edits {
                let (Cell::Value(value), start) = (row.cell(index), text.len()) else { continue };
                text.push_str(value);
                let applied = edits.iter().try_for_each(|edit| edit.replace(text, start, scratch));
                applied.map_err(|error| with_remedy(error.in_column(&columns[index].name)))?;
                ends.push((nth * columns.len() + index, text.len()));
            }
        }
        let (mut ends, mut start) = (ends.iter().peekable(), 0);
        let cells = rows.flat_map(|row| row.cells()).enumerate().map(|(index, cell)| {
            let new = ends.next_if(|(edited, _)| *edited == index);
            new.map_or(cell, |&(_, end)| Cell::Value(&text[std::mem::replace(&mut start, end)..end]))
        });
        out.emit(change, change.op(), &self.result, cells)
    }
}

fn with_remedy(error: Error) -> Error {
    match error.remedy() {
        Some(_) => error,
        None => error.with_remedy("change the rule, or correct or filter such values in a step before it"),
    }
}

impl Rule {
    /// Adjusts its column in `table`, and returns that column's index and the edit for its cells.
    fn fit(&self, table: &mut Table) -> Result<(usize, Edit)> {
        let index = self.find(table)?;
        if table.key.contains(&index) && !matches!(self.edit, Edit::Own(_)) {
            return Err(Error::fatal("a rule on a key column could give two rows one key, and so lose one")
                .with_remedy("remove the rule or, if keys stay distinct, write it as your own with `Rules::rule`"));
        }
        let column = &mut table.columns[index];
        let edit = self.edit.fit(column).map_err(|error| error.with_remedy("remove the rule for this column"))?;
        if let Some(backfill) = &mut column.backfill {
            edit.replace(backfill, 0, &mut String::new()).map_err(with_remedy)?;
        }
        Ok((index, edit))
    }

    fn find(&self, table: &Table) -> Result<usize> {
        let columns = &table.columns;
        let mut alike = (0..columns.len()).filter(|&index| columns[index].name.to_uppercase() == self.upper_column);
        match (table.column(&self.column), alike.next(), alike.next()) {
            (Some(index), ..) | (None, Some(index), None) => Ok(index),
            (None, None, _) => Err(Error::fatal("a rule names a column that the table lacks")
                .with_remedy("correct the name, or set `table` to the table that the rules are for")),
            _ => Err(Error::fatal("a rule names several columns that differ only in case")
                .with_remedy("spell it exactly as one of them")),
        }
    }
}

/// The step's `config` in a descriptor.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    table: Option<String>,
    upper: Vec<String>,
    lower: Vec<String>,
    round: BTreeMap<String, u8>,
}

impl From<Options> for Rules {
    fn from(options: Options) -> Self {
        let rules = Self { table: options.table, ..Self::new() };
        let rules = options.upper.into_iter().fold(rules, Self::upper);
        let rules = options.lower.into_iter().fold(rules, Self::lower);
        options.round.into_iter().fold(rules, |rules, (column, places)| rules.round(column, places))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::structure::{Index, UserType, UserTypeKind};
    use crate::{Column, ErrorKind, TableName, Type, transform};

    const ROW: [&str; 4] = ["1", "Weiß", "A@B", "99.995"];

    fn table(name: &str) -> Table {
        let types = [Type::Int32, Type::Text, Type::Text, Type::Decimal(Some((5, 3)))];
        let columns = ["id", "name", "EMAIL", "amount"].into_iter().zip(types).map(|(name, ty)| Column::new(name, ty));
        Table::new(TableName::new("s", name), columns).with_key([0])
    }

    fn insert(table: &Arc<Table>, row: [&str; 4]) -> Batch {
        let mut batch = Batch::new("log");
        batch.push(Op::Insert, table, 1, row).unwrap();
        batch
    }

    /// Each change that comes out, as its operation and its cells.
    async fn through(rules: &Rules, batch: Batch) -> Result<Vec<String>> {
        let shown = |change: Change<'_>| {
            let cells = change.before().into_iter().chain(change.after()).flat_map(|row| row.cells());
            let cells = cells.map(|cell| cell.value().map_or(format!("{cell:?}"), String::from));
            cells.fold(change.op().as_str().to_owned(), |all, cell| format!("{all}|{cell}"))
        };
        Ok(transform::apply(rules, batch).await?.iter().map(shown).collect())
    }

    #[tokio::test]
    async fn old_and_new_values_are_edited_and_all_else_is_kept() {
        let table = Arc::new(table("t"));
        let mut batch = insert(&table, ROW);
        let new = ["1".into(), Cell::Unchanged, Cell::Null, "NaN".into()];
        batch.push(Op::Update, &table, 2, ROW.map(Cell::Value).into_iter().chain(new)).unwrap();
        batch.push(Op::Delete, &table, 3, ["1".into(), Cell::Unchanged, "".into(), Cell::Unchanged]).unwrap();
        batch.push(Op::Message, Table::messages(), 4, ["name", "\\x"]).unwrap();
        batch.push(Op::Drop, &Arc::new(Table::new(table.name.clone(), [])), 5, [""; 0]).unwrap();
        let expected = [
            "insert|1|WEISS|a@b|100.00",
            "update|1|WEISS|a@b|100.00|1|Unchanged|Null|NaN",
            "delete|1|Unchanged||Unchanged",
            "message|name|\\x",
            "drop",
        ];
        assert_eq!(through(&Rules::standard(), batch).await.unwrap(), expected);
    }

    #[tokio::test]
    async fn rules_chain_and_keep_to_their_table() {
        let mut batch = insert(&Arc::new(table("t")), ROW);
        batch.push(Op::Insert, &Arc::new(table("u")), 2, ROW).unwrap();
        let options = r#"{"table": "s.t", "upper": ["name"], "lower": ["email"], "round": {"amount": 0}}"#;
        let rules = serde_json::from_str::<Rules>(options).unwrap().checked().unwrap();
        let rules = rules.rule("name", |name| Ok(format!("{name}x"))).rule("id", |id| Ok(id.repeat(2)));
        assert_eq!(through(&rules, batch).await.unwrap(), ["insert|11|WEISSx|a@b|100", "insert|1|Weiß|A@B|99.995"]);
        assert_eq!(Rules::new().table("t").checked().unwrap_err().kind(), ErrorKind::Config);
    }

    #[tokio::test]
    async fn every_batch_gets_the_same_adjusted_table() {
        let mut source = table("t");
        source.columns[1].declared_type = "character varying(4)".into();
        source.columns[3].backfill = Some("0.125".into());
        let index = |unique| Index { name: "i".into(), unique, definition: "(name)".into() };
        let types = vec![UserType { name: TableName::new("s", "mood"), kind: UserTypeKind::Enum(Vec::new()) }];
        source.structure =
            Arc::new(Structure { types, indexes: vec![index(true), index(false)], ..Structure::default() });
        let (source, rules) = (Arc::new(source), Rules::standard());
        let mut notice = Batch::new("log");
        notice.push(Op::Schema, &source, 1, [""; 0]).unwrap();

        let result = transform::apply(&rules, notice).await.unwrap().tables.remove(0);
        assert!(Arc::ptr_eq(&result, &transform::apply(&rules, insert(&source, ROW)).await.unwrap().tables[0]));
        let amount = &result.columns[3];
        assert_eq!((&amount.ty, amount.backfill.as_deref()), (&Type::Decimal(Some((5, 2))), Some("0.13")));
        assert_eq!(result.columns[1].declared_type, "");
        assert_eq!((result.structure.types.len(), &result.structure.indexes), (1, &vec![index(false)]));
    }

    #[tokio::test]
    async fn plans_of_tables_that_are_gone_are_forgotten() {
        let rules = Rules::standard();
        for _ in 0..200 {
            through(&rules, insert(&Arc::new(table("t")), ROW)).await.unwrap();
        }
        assert!(rules.plans.0.lock().unwrap().len() < 20);
    }

    #[tokio::test]
    async fn an_error_names_the_column_and_a_remedy_but_no_value() {
        let mut twins = table("t");
        twins.columns[1].name = "Email".into();
        let twins = Arc::new(twins);
        for (rules, kind, cause) in [
            (Rules::new().upper("nmae"), ErrorKind::Fatal, "table lacks (table s.t, column nmae, at 1:0)"),
            (Rules::new().lower("email"), ErrorKind::Fatal, "differ only in case"),
            (Rules::new().upper("amount"), ErrorKind::Fatal, "only text"),
            (Rules::new().round("id", 0), ErrorKind::Fatal, "key column"),
            (Rules::new().round("Email", 2), ErrorKind::Record, "(table s.t, column Email, at 1:0)"),
        ] {
            let error = through(&rules, insert(&twins, ["secret"; 4])).await.unwrap_err();
            assert!(error.kind() == kind && error.remedy().is_some(), "{error}");
            assert!(error.to_string().contains(cause) && !format!("{error:?}").contains("secret"), "{error}");
        }
    }
}
