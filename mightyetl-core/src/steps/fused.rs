//! Adjacent steps as one [`Transform`], with a plan for each version of a table.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use async_trait::async_trait;

use super::names::{is_slip, names_table, suggest};
use super::pass::Pass;
use super::plan::{Plan, Planner};
use crate::{Batch, Error, Op, Output, Result, Table, TableName, Transform};

/// What the options of every step have. [`step!`] implements it.
pub(super) trait Scoped: Send + Sync + 'static {
    /// Its `type` in a descriptor.
    fn kind(&self) -> &'static str;

    /// Its `table` option.
    fn scope(&self) -> Option<&str>;
}

/// A step that can share one pass over a row with its neighbours.
pub(super) trait Step: Scoped {
    /// Adds its work on a table in its scope.
    fn plan(&self, planner: &mut Planner) -> Result<()>;

    /// Finds what is wrong with its options, whatever the table.
    fn verify(&self) -> Result<()> {
        Ok(())
    }

    /// The tables that it renames.
    fn renamed_tables(&self) -> Vec<&str> {
        Vec::new()
    }

    /// Gives a table in its scope its next name.
    fn rename(&self, _table: &mut TableName) {}

    /// Every table that it names.
    fn named(&self) -> Vec<&str> {
        self.scope().into_iter().chain(self.renamed_tables()).collect()
    }
}

/// Steps that run in one pass.
pub struct Fused {
    steps: Vec<Arc<dyn Step>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By the address of their source table, which the weak pointer keeps from any other. They outlive a batch because
    /// targets tell versions of a table apart by address too.
    plans: HashMap<usize, (Weak<Table>, Arc<Plan>)>,
    /// The table that each result comes from.
    origins: HashMap<TableName, TableName>,
    /// Tables that a step names, but that neither the catalog nor a row has shown yet.
    unseen: BTreeSet<String>,
    finite: bool,
    masks_key: bool,
}

impl Fused {
    pub(super) fn of(step: impl Step) -> Self {
        Self::new(vec![Arc::new(step)])
    }

    fn new(steps: Vec<Arc<dyn Step>>) -> Self {
        Self { steps, state: Mutex::default() }
    }

    /// These steps, and then those of `next`.
    pub(super) fn then(&self, next: &Self) -> Self {
        Self::new([&self.steps[..], &next.steps].concat())
    }

    /// Checks the options, and the tables that they name against those that come in. If `tables` may not be all, a
    /// name that is none of them is watched for as rows come.
    pub(super) fn check(&self, tables: &[Arc<Table>], complete: bool, finite: bool) -> Vec<Error> {
        let mut names: Vec<_> = tables.iter().map(|table| table.name.clone()).collect();
        let (mut problems, mut unseen) = (Vec::new(), BTreeSet::new());
        for step in &self.steps {
            problems.extend(step.verify().err().map(|error| blame(&**step, error)));
            for named in step.named().into_iter().filter(|named| !names.iter().any(|name| names_table(named, name))) {
                match complete {
                    true => problems.push(blame(&**step, no_such_table(named, &names))),
                    false => _ = unseen.insert(named.into()),
                }
            }
            names.iter_mut().filter(|name| applies(&**step, name)).for_each(|name| step.rename(name));
        }
        *self.state() = State { unseen, finite, ..State::default() };
        problems
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn plan(&self, source: &Arc<Table>) -> Result<Arc<Plan>> {
        let (state, address) = (&mut *self.state(), Arc::as_ptr(source).addr());
        if let Some((_, plan)) = state.plans.get(&address) {
            return Ok(plan.clone());
        }
        if state.plans.len() == state.plans.capacity() {
            state.plans.retain(|_, (source, _)| source.strong_count() > 0);
        }
        let mut planner = Planner::new(source);
        for (place, step) in self.steps.iter().enumerate() {
            let planned = state.watch(&**step, &planner.table.name).and_then(|()| planner.add(place, &**step));
            planned.map_err(|error| blame(&**step, error).in_table(&source.name))?;
        }
        state.masks_key |= planner.masks_key;
        let plan = Arc::new(planner.finish(source, state.finite));
        state.claim(&plan.result(source).name, &source.name)?;
        state.plans.insert(address, (Arc::downgrade(source), plan.clone()));
        Ok(plan)
    }

    /// A table that is gone has only its name.
    fn dropped(&self, source: &Table) -> Result<Arc<Table>> {
        let mut table = source.clone();
        for step in &self.steps {
            if applies(&**step, &table.name) {
                step.rename(&mut table.name);
            }
        }
        self.state().claim(&table.name, &source.name)?;
        Ok(Arc::new(table))
    }
}

impl State {
    /// In one table, rows with equal keys would overwrite each other, and a truncate of either would empty both.
    fn claim(&mut self, result: &TableName, source: &TableName) -> Result<()> {
        match self.origins.entry(result.clone()).or_insert_with(|| source.clone()) {
            origin if origin == source => Ok(()),
            origin => Err(Error::fatal(format!("a `rename` step gives both {origin} and {source} the name {result}"))
                .with_remedy("give each table a name of its own")),
        }
    }

    /// Keeps a misspelt table from passing in silence where no catalog tells.
    fn watch(&mut self, step: &dyn Step, table: &TableName) -> Result<()> {
        for named in step.named() {
            if names_table(named, table) {
                self.unseen.remove(named);
            } else if self.unseen.contains(named) {
                if self.finite && is_slip(named, table) {
                    return Err(no_such_table(named, std::slice::from_ref(table)));
                }
                tracing::warn!(
                    "the `{}` step is for {named}, which has not come so far, and not for {table}",
                    step.kind()
                );
            }
        }
        Ok(())
    }
}

pub(super) fn applies(step: &dyn Step, table: &TableName) -> bool {
    step.scope().is_none_or(|scope| names_table(scope, table))
}

fn blame(step: &dyn Step, error: Error) -> Error {
    error.context(format_args!("step `{}`", step.kind()))
}

fn no_such_table(named: &str, tables: &[TableName]) -> Error {
    let spelt = |table: &TableName| if named.contains('.') { table.to_string() } else { table.name.clone() };
    let known: Vec<_> = tables.iter().map(spelt).collect();
    Error::fatal(format!("no table `{named}` comes to it"))
        .with_remedy(suggest(named, known.iter().map(String::as_str)))
}

#[async_trait]
impl Transform for Fused {
    async fn apply(&self, input: &Batch, out: &mut Output) -> Result<()> {
        // The plans of this batch's tables, by their place in it.
        let mut plans: Vec<Option<Arc<Plan>>> = vec![None; input.tables.len()];
        let mut pass = Pass::default();
        for change in input {
            match change.op() {
                Op::Message | Op::Publish => out.keep(change)?,
                Op::Drop => out.emit(change, Op::Drop, &self.dropped(change.table())?, [""; 0])?,
                _ => {
                    let plan = match &mut plans[change.entry.table as usize] {
                        Some(plan) => plan,
                        none => none.insert(self.plan(change.table())?),
                    };
                    pass.run(plan, change, out)?;
                }
            }
        }
        Ok(())
    }

    fn reshape(&self, table: &Arc<Table>) -> Result<Option<Arc<Table>>> {
        Ok(Some(self.plan(table)?.result(table).clone()))
    }

    fn is_pure(&self) -> bool {
        true
    }

    fn fusion(&self) -> Fusion<'_> {
        Fusion::Fused(self)
    }
}

/// Whether a [`Transform`] can share a pass with its neighbours.
pub enum Fusion<'a> {
    /// It cannot.
    Apart,
    /// It is the options of this step.
    Step(Box<Fused>),
    /// It is such steps.
    Fused(&'a Fused),
}

impl Fusion<'_> {
    /// How many of the steps that a user wrote it is.
    pub(crate) fn count(&self) -> usize {
        if let Self::Fused(fused) = self { fused.steps.len() } else { 1 }
    }

    /// The table that comes out of it under this name, if it is known to have another on the way in.
    pub(super) fn origin(&self, table: &str) -> Option<String> {
        let Self::Fused(fused) = self else { return None };
        fused.state().origins.iter().find(|(result, _)| result.to_string() == table).map(|(_, it)| it.to_string())
    }

    /// The [slot](super::plan) of each column that it makes of a table, if those are known.
    pub(crate) fn slots(&self, table: &Arc<Table>) -> Result<Vec<usize>> {
        let Self::Fused(fused) = self else { return Ok(Vec::new()) };
        Ok(fused.plan(table)?.outputs.clone())
    }

    /// Whether it has masked a table's key, which errors then must not show.
    pub(crate) fn masks_key(&self) -> bool {
        matches!(self, Self::Fused(fused) if fused.state().masks_key)
    }
}

/// Makes the options of a [`Step`] a [`Transform`], with the builder methods that every step has.
macro_rules! step {
    ($options:ident, $kind:literal) => {
        impl super::fused::Scoped for $options {
            fn kind(&self) -> &'static str {
                $kind
            }

            fn scope(&self) -> Option<&str> {
                self.table.as_deref()
            }
        }

        impl $options {
            /// Applies it only to `schema.table`, or to the tables with this name in any schema. Case matters.
            pub fn table(self, table: impl Into<String>) -> Self {
                Self { table: Some(table.into()), ..self }
            }

            /// The step, if its options fit together. Otherwise the pipeline meets the same error when it starts.
            pub fn checked(self) -> crate::Result<Self> {
                super::fused::Step::verify(&self).map(|()| self)
            }
        }

        // A pipeline takes `fusion`, and so keeps its plans from one batch to the next.
        #[async_trait::async_trait]
        impl crate::Transform for $options {
            async fn apply(&self, input: &crate::Batch, out: &mut crate::Output) -> crate::Result<()> {
                super::Fused::of(self.clone()).apply(input, out).await
            }

            fn name(&self) -> &str {
                $kind
            }

            fn reshape(
                &self,
                table: &std::sync::Arc<crate::Table>,
            ) -> crate::Result<Option<std::sync::Arc<crate::Table>>> {
                super::Fused::of(self.clone()).reshape(table)
            }

            fn fusion(&self) -> super::Fusion<'_> {
                super::Fusion::Step(Box::new(super::Fused::of(self.clone())))
            }
        }
    };
}
pub(super) use step;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::steps::Select;
    use crate::{Column, Type};

    #[test]
    fn a_table_keeps_its_plan_until_it_is_gone() {
        let fused = Fused::of(Select::new(["b"]));
        for _ in 0..200 {
            let columns = ["a", "b"].map(|name| Column::new(name, Type::Text));
            let table = Arc::new(Table::new(TableName::new("s", "t"), columns));
            let [first, second] = [(); 2].map(|()| fused.reshape(&table).unwrap().unwrap());
            assert!(Arc::ptr_eq(&first, &second));
        }
        assert!(fused.state().plans.len() < 20);
    }
}
