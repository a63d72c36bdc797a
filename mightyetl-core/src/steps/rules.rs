//! Rules for the values of named columns, as a step and for batches.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::edit::Edit;
use super::fused::{Step, step};
use super::options::require_work;
use super::plan::{Made, Planner};
use crate::Result;

/// Changes the case of columns, rounds them, or runs your own functions on them.
///
/// The same rules serve as a step of a pipeline and in an [`Admission`](crate::admission::Admission). Names match in
/// any case, rules for one column run in the order given, and NULL and unchanged cells are left alone. A step applies
/// them to each value of an array.
///
/// A record of a batch need not have a rule's column. A table must, so that a misspelt name cannot let values through.
///
/// ```
/// use mightyetl_core::Rules;
///
/// let rules = Rules::new().upper("name").round("amount", 2).rule("phone", |phone| Ok(phone.replace(' ', "")));
/// ```
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(from = "Options")]
#[schemars(with = "Options")]
#[must_use]
pub struct Rules {
    table: Option<String>,
    rules: Vec<Rule>,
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
    /// To refuse a value, return an [`Error::record`](crate::Error::record) that does not repeat it. On a key column, different values have
    /// to stay different.
    pub fn rule(
        self,
        column: impl Into<String>,
        rule: impl Fn(&str) -> Result<String> + Send + Sync + 'static,
    ) -> Self {
        self.with(column.into(), Edit::Own(Arc::new(rule)))
    }

    fn with(mut self, column: String, edit: Edit) -> Self {
        self.rules.push(Rule { upper_column: column.to_uppercase(), column, edit });
        self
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
}

step!(Rules, "rules");

impl Step for Rules {
    fn verify(&self) -> Result<()> {
        require_work(self.rules.len(), "`upper`, `lower` or `round`")
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        for Rule { column, edit, .. } in &self.rules {
            let index = planner.table.find_column(column)?;
            if !matches!(edit, Edit::Own(_)) {
                planner
                    .refuse_key(index, "remove the rule, or write your own with `Rules::rule` if keys stay distinct")?;
            }
            planner.per_value(index, |planner| {
                let edit = edit.fit(&mut planner.table.columns[index]);
                let edit =
                    edit.map_err(|error| error.in_column(column).with_remedy("remove the rule for this column"))?;
                planner.edit(index, move |text, out| match edit.append(text, out) {
                    Ok(()) => Ok(Made::Text),
                    Err(error) if error.remedy().is_some() => Err(error),
                    Err(error) => {
                        Err(error.with_remedy("change the rule, or correct or filter such values in a step before it"))
                    }
                })
            })?;
        }
        Ok(())
    }
}

/// The step's `config` in a descriptor.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Options {
    /// The table that the rules are for. Default: every table.
    table: Option<String>,
    /// Columns to turn to upper case.
    upper: Vec<String>,
    /// Columns to turn to lower case.
    lower: Vec<String>,
    /// Columns to round, each with its number of decimal places.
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
    use crate::steps::tests::{run, shown};
    use crate::structure::{Index, Structure, UserType, UserTypeKind};
    use crate::{Batch, Cell, Column, ErrorKind, Op, Table, TableName, Transform, Type};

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

    async fn through(rules: &Rules, batch: Batch) -> Result<Vec<String>> {
        run(rules, batch).await.map(|batch| shown(&batch))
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
            "update|1|WEISS|a@b|100.00|1|WEISS|~|NaN",
            "delete|1|?||?",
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

    #[test]
    fn the_table_is_adjusted_to_the_edited_values() {
        let mut source = table("t");
        source.columns[1].declared_type = "character varying(4)".into();
        source.columns[3].backfill = Some("0.125".into());
        let index = |unique| Index::new("i", unique, "(name)");
        let types = vec![UserType { name: TableName::new("s", "mood"), kind: UserTypeKind::Domain("text".into()) }];
        source.structure =
            Arc::new(Structure { types, indexes: vec![index(true), index(false)], ..Structure::default() });
        let result = Rules::standard().reshape(&Arc::new(source)).unwrap().unwrap();
        let amount = &result.columns[3];
        assert_eq!((&amount.ty, amount.backfill.as_deref()), (&Type::Decimal(Some((5, 2))), Some("0.13")));
        assert_eq!(result.columns[1].declared_type, "");
        assert_eq!((result.structure.types.len(), &result.structure.indexes), (1, &vec![index(false)]));
    }

    #[tokio::test]
    async fn an_error_names_the_column_and_a_remedy_but_no_value() {
        let mut twins = table("t");
        twins.columns[1].name = "Email".into();
        let twins = Arc::new(twins);
        for (rules, kind, cause) in [
            (Rules::new().upper("nmae"), ErrorKind::Fatal, "table lacks (table s.t, column nmae)"),
            (Rules::new().lower("email"), ErrorKind::Fatal, "differ only in case"),
            (Rules::new().upper("amount"), ErrorKind::Fatal, "only text"),
            (Rules::new().round("id", 0), ErrorKind::Fatal, "key column"),
            (Rules::new().round("Email", 2), ErrorKind::Record, "column Email"),
        ] {
            let error = through(&rules, insert(&twins, ["secret"; 4])).await.unwrap_err();
            assert!(error.kind() == kind && error.remedy().is_some(), "{error}");
            assert!(error.to_string().contains(cause) && !format!("{error:?}").contains("secret"), "{error}");
        }
    }
}
