//! The `dn` step.

use std::cell::RefCell;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::condition::Condition;
use super::derive::{Derived, Formula, When};
use super::fused::{Step, step};
use super::options::{Named, require_work};
use super::plan::{Function, Input, Made, Planner};
use super::repeated::{self, DN};
use super::{Part, Template, sieve};
use crate::value::{self, Dn};
use crate::{Error, Result, Type};

/// The attributes of the standard schemas and of Active Directory whose values name other entries.
const REFERENCES: &[&str] = &[
    "aliasedObjectName",
    "assistant",
    "associatedName",
    "directReports",
    "distinguishedName",
    "documentAuthor",
    "managedBy",
    "managedObjects",
    "manager",
    "member",
    "memberOf",
    "nsRoleDN",
    "owner",
    "pwdPolicySubentry",
    "roleOccupant",
    "secretary",
    "seeAlso",
    "uniqueMember",
];

/// Builds the names of directory entries, or moves them to another base. It is `dn` in a descriptor.
///
/// The column `dn` becomes the key. That no two entries get one name is for a target to enforce.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct RewriteDn {
    /// The table that it is for. Default: every table.
    table: Option<String>,
    /// The name, such as `uid={{ uid }},dc=example`. Values are escaped, and a row that lacks one is rejected.
    template: Option<Template>,
    /// The conditions, by column, of the rows that `template` is for. Default: every row.
    #[serde(default)]
    when: Named<Condition>,
    /// Each new base, by the old one. It moves the entries, and what attributes such as member and manager name.
    #[serde(default, rename = "move")]
    moves: Named<String>,
    /// Further attributes whose values `move` is for.
    #[serde(default)]
    attributes: Vec<String>,
}

impl RewriteDn {
    /// Changes no name so far.
    pub fn new() -> Self {
        Self::default()
    }

    /// Builds each name, such as `uid={{ uid }},dc=example`. Values are escaped, and a row that lacks one is rejected.
    pub fn template(self, template: Template) -> Self {
        Self { template: Some(template), ..self }
    }

    /// Limits the [template](Self::template) to the rows that meet a condition, and any others that are set.
    pub fn when(mut self, column: impl Into<String>, condition: Condition) -> Self {
        self.when.0.push((column.into(), condition));
        self
    }

    /// Moves the entries at and below a base, and what attributes such as `member` and `manager` name there.
    pub fn move_base(mut self, old: impl Into<String>, new: impl Into<String>) -> Self {
        self.moves.0.push((old.into(), new.into()));
        self
    }

    /// Adds an attribute whose values are names to be [moved](Self::move_base).
    pub fn attribute(mut self, name: impl Into<String>) -> Self {
        self.attributes.push(name.into());
        self
    }

    /// Each old base with its new one, the deepest first.
    fn bases(&self) -> Result<Vec<(Dn, Dn)>> {
        let base = |text: &String| {
            Dn::parse(text).ok().filter(|base| base.depth() > 0).ok_or_else(|| {
                Error::config(format!("`{text}` in `move` is not a distinguished name"))
                    .with_remedy(r#"write each as "dc=old,dc=com": "dc=new,dc=org", in quotes"#)
            })
        };
        let mut bases = Vec::<(Dn, Dn)>::new();
        for (old, new) in &self.moves.0 {
            let pair = (base(old)?, base(new)?);
            if bases.iter().any(|(known, _)| *known == pair.0) {
                return Err(Error::config(format!("`{old}` is in `move` twice")).with_remedy("name it once"));
            }
            bases.push(pair);
        }
        bases.sort_by_key(|(old, _)| std::cmp::Reverse(old.depth()));
        Ok(bases)
    }

    fn build(&self, template: &Template, planner: &mut Planner) -> Result<()> {
        let (formula, when) = (Formula::new(template, planner)?, When::new(&self.when, planner)?);
        let index = planner.table.find_column(DN).ok();
        let own = index.filter(|_| !self.when.0.is_empty()).map(|index| planner.input(index));
        let inputs: Vec<_> = formula.inputs().chain(when.inputs()).chain(own.clone()).collect();
        planner.require_all_values(&inputs);
        let lacks = |input: &Input| {
            Err(Error::record("the row has no value for a part of its name")
                .in_column(&input.name)
                .with_remedy("give it one, or leave such rows out with `when`"))
        };
        let slot = planner.derive(inputs, move |cells, out| match (when.holds(cells)?, formula.unsent(cells)) {
            (Ok(false), _) => Ok(own.as_ref().map_or(Derived::Null, |own| Derived::Copy(own.slot))),
            (Err(slot), _) | (_, Some(slot)) => Ok(Derived::Unsent(slot)),
            (Ok(true), None) => formula.render(cells, Dn::escape, lacks, out).map(|_| Derived::Text),
        });
        planner.assign(index, DN, slot, Type::Text);
        planner.rekey(vec![planner.table.find_column(DN)?]);
        Ok(())
    }

    fn relocate(&self, planner: &mut Planner) -> Result<()> {
        let (dn, bases) = (planner.table.find_column(DN)?, Arc::new(self.bases()?));
        bases.iter().try_for_each(|(old, new)| rename_base(old, new, dn, planner))?;
        let mut columns = planner.find_each(&self.attributes)?;
        for (index, column) in planner.table.columns.iter().enumerate() {
            let name = column.name.split(';').next().unwrap_or_default();
            columns.extend(REFERENCES.iter().any(|known| known.eq_ignore_ascii_case(name)).then_some(index));
        }
        columns.push(dn);
        columns.sort_unstable();
        columns.dedup();
        for index in columns {
            let bases = bases.clone();
            planner.per_text(index, move |text, out| match moved(text, &bases, out) {
                Err(invalid) if index == dn => Err(Error::from(invalid).with_remedy("correct it, or set `template`")),
                made => Ok(made.unwrap_or(Made::Same)),
            })?;
        }
        if planner.table.key != [dn] {
            planner.rekey(vec![dn]);
        }
        Ok(())
    }
}

step!(RewriteDn, "dn");

impl Step for RewriteDn {
    fn verify(&self) -> Result<()> {
        require_work(self.moves.0.len() + usize::from(self.template.is_some()), "`template` or `move`")?;
        if self.template.is_none() && !self.when.0.is_empty() || self.moves.0.is_empty() && !self.attributes.is_empty()
        {
            return Err(Error::config("`when` is for `template`, and `attributes` for `move`")
                .with_remedy("set that too, or remove the option"));
        }
        // No attribute's name has a backslash, so a field anywhere but in a value fails.
        let sample = |part| if let Part::Text(text) = part { text } else { r"\78" };
        let sample = self.template.as_ref().map(|template| template.parts().map(sample).collect::<String>());
        if sample.is_some_and(|sample| !Dn::parse(&sample).is_ok_and(|dn| dn.depth() > 0)) {
            return Err(Error::config("`template` is not a distinguished name with fields in its values")
                .with_remedy("write it as uid={{ uid }},ou=people,dc=example"));
        }
        sieve::verify_each(&self.when)?;
        self.bases().map(drop)
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        self.template.iter().try_for_each(|template| self.build(template, planner))?;
        if self.moves.0.is_empty() { Ok(()) } else { self.relocate(planner) }
    }
}

fn moved(text: &str, bases: &[(Dn, Dn)], out: &mut String) -> Result<Made, value::Invalid> {
    // A `uniqueMember` may end in bits that tell entries of one name apart: `#'0101'B`.
    let (name, bits) = text.split_at(text.strip_suffix("'B").and_then(|text| text.rfind("#'")).unwrap_or(text.len()));
    with_dn(name, |dn| {
        let Some((own, new)) = bases.iter().find_map(|(old, new)| Some((dn.below(old)?, new))) else {
            return Made::Same;
        };
        out.extend([own, if own.is_empty() { "" } else { "," }, new.as_str(), bits]);
        Made::Text
    })
}

fn with_dn<T>(text: &str, take: impl FnOnce(&Dn) -> T) -> Result<T, value::Invalid> {
    thread_local!(static NAME: RefCell<Dn> = RefCell::default());
    NAME.with_borrow_mut(|dn| dn.read(text).map(|()| take(dn)))
}

/// A base's own entry holds the value that names it, as `dc=old` has `dc: old`. A server refuses it with another name.
fn rename_base(old: &Dn, new: &Dn, dn: usize, planner: &mut Planner) -> Result<()> {
    let ([(attribute, from)], [(same, to)]) = (&old.naming()[..], &new.naming()[..]) else { return Ok(()) };
    let index =
        planner.table.find_column(attribute).ok().filter(|_| attribute.eq_ignore_ascii_case(same) && from != to);
    let Some(index) = index else { return Ok(()) };
    let ty = planner.table.columns[index].ty.clone();
    if *repeated::element(&ty).unwrap_or(&ty) != Type::Text {
        return Ok(());
    }
    let (from, to) = (from.to_lowercase(), to.clone());
    let mut rename: Function = Arc::new(move |value, out| {
        out.push_str(if value.to_lowercase() == from { &to } else { value });
        Ok(Made::Text)
    });
    if ty != Type::Text {
        rename = Arc::new(repeated::of_each(rename));
    }
    let (own, dn, old) = (planner.input(index), planner.input(dn), old.clone());
    let inputs = vec![own.clone(), dn.clone()];
    planner.touched.edited.push(own.name.clone());
    planner.slots[index] =
        planner.derive(inputs, move |cells, out| match (cells(own.slot).value(), cells(dn.slot).value()) {
            (Some(text), Some(name)) if with_dn(name, |dn| *dn == old) == Ok(true) => {
                rename(text, out).map(|_| Derived::Text)
            }
            _ => Ok(Derived::Copy(own.slot)),
        });
    Ok(())
}
