//! What the steps make of a table, and what its two ends can do alike.

use std::mem::discriminant;
use std::sync::Arc;

use super::forms::{Form, is_exact_number};
use super::{Layout, Storage};
use crate::{Error, Result, Table, Transform, Type, transform};

/// A table's way from the source through the steps.
pub(super) struct Route {
    pub(super) source: Arc<Table>,
    pub(super) result: Arc<Table>,
    /// For each column of the result, the source's column whose values it is known to have unchanged.
    origins: Vec<Option<usize>>,
}

/// Fails for the first step that might not make the same of a row now as it did in the pipeline.
pub(super) fn require_pure(steps: &[Arc<dyn Transform>]) -> Result<()> {
    let Some(index) = steps.iter().position(|step| !step.is_pure()) else { return Ok(()) };
    let step = transform::label(&steps[..index], 0, steps[index].name());
    Err(Error::fatal(format!("the pipeline cannot be verified, as what {step} makes may depend on more than the row"))
        .with_remedy("use ready-made steps in its place, or implement `Transform::is_pure` for a step of your own"))
}

impl Route {
    pub(super) fn of(source: &Arc<Table>, steps: &[Arc<dyn Transform>]) -> Result<Self> {
        let (mut result, mut origins) = (source.clone(), Vec::from_iter((0..source.columns.len()).map(Some)));
        for (index, step) in steps.iter().enumerate() {
            let next = step.reshape(&result)?.ok_or_else(|| {
                let step = transform::label(&steps[..index], 0, step.name());
                Error::fatal(format!("the pipeline cannot be verified, as {step} does not say what table it makes"))
                    .in_table(&source.name)
                    .with_remedy("implement `Transform::reshape` for it")
            })?;
            let slots = step.fusion().slots(&result)?;
            origins = (0..next.columns.len()).map(|column| *origins.get(*slots.get(column)?)?).collect();
            result = next;
        }
        Ok(Self { source: source.clone(), result, origins })
    }

    /// The source's columns that are the result's key, if it has one that the steps leave as it is.
    pub(super) fn key_origins(&self) -> Option<Vec<usize>> {
        let origins: Option<Vec<_>> = self.result.key.iter().map(|&column| self.origins[column]).collect();
        origins.filter(|origins| !origins.is_empty())
    }

    /// What becomes of a source's column that numbers new rows: itself, or a number that was made of it.
    pub(super) fn numbered(&self, name: &str) -> Option<usize> {
        let (source, columns) = (self.source.column(name)?, &self.result.columns);
        let id = self.source.columns[source].id;
        let converted = || {
            let found = columns.iter().position(|it| if id.is_some() { it.id == id } else { it.name == name });
            found.filter(|&index| is_exact_number(&columns[index].ty))
        };
        self.origins.iter().position(|origin| *origin == Some(source)).or_else(converted)
    }
}

/// How the two ends of a table are compared.
pub(super) struct Terms {
    /// One for each column of the result.
    pub(super) forms: Vec<Form>,
    /// Whether each end can look up the other's keys. If not, rows are found by reading them all.
    pub(super) by_key: bool,
    /// Whether a range of the key's first column means the same to both.
    pub(super) by_range: bool,
}

impl Terms {
    pub(super) fn between(route: &Route, source: &Layout, target: &Layout) -> Self {
        let columns = route.result.columns.iter().zip(&target.columns);
        let forms = columns.map(|(column, held)| Form::between(&column.ty, held)).collect();
        let origins = route.key_origins().unwrap_or_default();
        let key = origins.iter().zip(&route.result.key);
        let key: Vec<_> = key.map(|(&origin, &column)| (&source.columns[origin], &target.columns[column])).collect();
        let by_key = !key.is_empty() && key.iter().all(|(source, target)| search_alike(source, target));
        let by_range = by_key && {
            let (source, target) = key[0];
            let orders = source.order.as_ref().zip(target.order.as_ref());
            orders.is_some_and(|(one, other)| one == other || is_exact_number(&source.ty))
        };
        Self { forms, by_key, by_range }
    }
}

fn search_alike(source: &Storage, target: &Storage) -> bool {
    let is_word = |ty: &Type| matches!(ty, Type::Text | Type::Enum { .. } | Type::Uuid);
    let alike = match (&source.ty, &target.ty) {
        (Type::Other(one), Type::Other(other)) => one == other,
        (one, other) if is_exact_number(one) => is_exact_number(other),
        (one, other) if is_word(one) => is_word(other),
        (one, other) => discriminant(one) == discriminant(other),
    };
    // A trimmed key would not find the source's row that has the spaces.
    alike && source.searchable && target.searchable && (source.rewrites || !target.rewrites)
}
