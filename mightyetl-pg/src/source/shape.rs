//! The schema that a table's rows are delivered under, which is the same from the copy and from the stream.

use std::sync::Arc;

use mightyetl_core::copy::Schema;
use mightyetl_core::structure::Structure;
use mightyetl_core::value::{Token, array};
use mightyetl_core::{Cell, Column, Draft, Error, Result, Table, TableName, Type};

use super::Mode;
use super::catalog::{Attribute, Definition};
use super::session::Session;

#[derive(Clone)]
pub(super) struct Shape {
    pub(super) schema: Schema,
    has_money: bool,
}

impl Shape {
    pub(super) fn new(
        session: &Session,
        name: &TableName,
        attributes: &[&Attribute],
        key: &[String],
        structure: Structure,
    ) -> Result<Self> {
        let columns = attributes.iter().map(|attribute| {
            let mut column = Column::new(&attribute.name, attribute.ty.clone());
            column.declared_type.clone_from(&attribute.declared_type);
            column.id = u32::try_from(attribute.number).ok().filter(|&number| number > 0);
            column.collation.clone_from(&attribute.collation);
            column.numbering = attribute.numbering;
            column.nullable = attribute.nullable;
            column.default.clone_from(&attribute.default);
            column.backfill =
                attribute.backfill.as_ref().map(|text| plain_money(&column.ty, text).unwrap_or(text.clone()));
            column
        });
        let mut table = Table::new(name.clone(), columns);
        table.database.clone_from(&session.server.database);
        table.structure = Arc::new(structure);
        for name in key {
            table.key.push(table.column(name).ok_or_else(|| {
                Error::fatal("a column of the key is not among those that are read")
                    .in_table(&table.name)
                    .in_column(name)
                    .with_remedy("add it to the column list; a generated column can be in a key from PostgreSQL 18")
            })?);
        }
        Ok(Self {
            has_money: table.columns.iter().any(|column| matches!(innermost(&column.ty), Type::Money { .. })),
            schema: Schema::new(Arc::new(table)),
        })
    }

    /// The shape of a table as it is defined now.
    pub(super) fn of(session: &Session, table: &Definition) -> Result<Self> {
        let key = table.key_columns(session.config.mode);
        Self::new(session, &table.name, &delivered(session, table), key, table.structure.clone())
    }

    /// What the server sent, as text.
    #[inline]
    pub(super) fn text<'b>(&self, bytes: &'b [u8]) -> Result<&'b str> {
        simdutf8::basic::from_utf8(bytes)
            .map_err(|_| Error::fatal("the server sent text that is not UTF-8").in_table(&self.schema.table.name))
    }

    /// Adds the value of the column at `index`, as the server printed it.
    #[inline]
    pub(super) fn push(&self, draft: &mut Draft<'_>, index: usize, text: &str) -> Result<()> {
        if self.has_money && matches!(innermost(&self.schema.table.columns[index].ty), Type::Money { .. }) {
            return self.push_money(draft, index, text);
        }
        draft.push(Cell::Value(text));
        Ok(())
    }

    #[cold]
    fn push_money(&self, draft: &mut Draft<'_>, index: usize, text: &str) -> Result<()> {
        let unreadable = || Error::fatal("a malformed money value").in_table(&self.schema.table.name);
        draft.push(Cell::Value(&plain_money(&self.schema.table.columns[index].ty, text).ok_or_else(unreadable)?));
        Ok(())
    }
}

/// The columns that reach the targets: those that the log carries, less those that the user left out.
pub(super) fn delivered<'t>(session: &Session, table: &'t Definition) -> Vec<&'t Attribute> {
    let wanted = session.selection.rules[table.rule].tables.columns.as_ref();
    let published = table.published.as_ref().and_then(|published| published.columns.as_ref());
    let delivered = table.attributes.iter().filter(|attribute| {
        let logged = attribute.generated.is_none_or(|kind| kind == 's' && session.server.version >= 18);
        (logged || session.config.mode == Mode::Copy)
            && [wanted, published].into_iter().flatten().all(|list| list.contains(&attribute.name))
    });
    delivered.collect()
}

/// The condition that the rows which reach the targets meet.
pub(super) fn row_filter<'a>(session: &'a Session, table: &'a Definition) -> &'a str {
    let published = table.published.as_ref().and_then(|published| published.filter.as_deref());
    published.or(session.selection.rules[table.rule].tables.filter.as_deref()).unwrap_or("true")
}

pub(crate) fn innermost(ty: &Type) -> &Type {
    if let Type::Array { element, .. } = ty { innermost(element) } else { ty }
}

/// Rewrites money as plain decimals. Whatever the locale's symbols, the digits printed are those of the stored integer.
pub(crate) fn plain_money(ty: &Type, text: &str) -> Option<String> {
    let mut plain = String::new();
    match ty {
        Type::Array { element, delimiter } if matches!(innermost(ty), Type::Money { .. }) => {
            plain.push_str(&text[..text.find('{')?]);
            for token in array(text, *delimiter) {
                let token = token.ok()?;
                if !matches!(token, Token::Close) && !plain.is_empty() && !plain.ends_with(['{', '=']) {
                    plain.push(',');
                }
                match token {
                    Token::Open => plain.push('{'),
                    Token::Close => plain.push('}'),
                    Token::Null => plain.push_str("NULL"),
                    Token::Element(value) if matches!(**element, Type::Array { .. }) => {
                        plain.push_str(&format!("\"{}\"", plain_money(element, &value)?));
                    }
                    Token::Element(value) => plain.push_str(&plain_money(element, &value)?),
                }
            }
        }
        &Type::Money { scale } => {
            plain.extend(text.contains(['-', '(']).then_some('-'));
            plain.extend(text.chars().filter(char::is_ascii_digit));
            if scale > 0 {
                plain.insert(plain.len().checked_sub(scale.into())?, '.');
            }
        }
        _ => return None,
    }
    Some(plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn t9_money_keeps_its_value_in_any_locale() {
        for (printed, scale, plain) in [
            ("-$1,234.50", 2, "-1234.50"),
            ("($0.05)", 2, "-0.05"),
            ("1.234,50 €", 2, "1234.50"),
            ("￥-1,235", 0, "-1235"),
            ("د.ك. 1,234.500-", 3, "-1234.500"),
        ] {
            assert_eq!(plain_money(&Type::Money { scale }, printed).unwrap(), plain);
        }
        let array = Type::Array { element: Box::new(Type::Money { scale: 2 }), delimiter: b',' };
        let printed = r#"[0:1][1:2]={{"$1,000.00",NULL},{-$2.00,$0.00}}"#;
        assert_eq!(plain_money(&array, printed).unwrap(), "[0:1][1:2]={{1000.00,NULL},{-2.00,0.00}}");
    }
}
