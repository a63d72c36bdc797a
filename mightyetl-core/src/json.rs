//! Rows and changes as natural JSON, on one line.

use std::sync::Arc;

use crate::value::{self, Token};
use crate::{Catalog, Cell, Change, Op, Row, Table, Type};

/// Writes each change as one JSON object on one line.
///
/// A change is `{"op":"update","table":"public.orders","before":null,"after":{"id":1}}`, with rows as
/// [`Row::write_json`] has them. Of a finite source's rows it writes just the row.
#[derive(Debug, Default)]
pub struct JsonChanges {
    finite: bool,
    /// The latest table and its name as JSON.
    named: Option<(Arc<Table>, Vec<u8>)>,
}

impl JsonChanges {
    /// The writer for the changes of a source.
    pub fn new(source: &Catalog) -> Self {
        Self { finite: source.finite, named: None }
    }

    /// Appends a change. Returns false, and appends nothing, for one that is of no use to a reader, such as a notice.
    pub fn write(&mut self, change: Change<'_>, out: &mut Vec<u8>) -> bool {
        match (change.op(), change.after()) {
            (op, _) if op.is_notice() => return false,
            // A copy that starts again first empties its tables, which a list of rows has no need of.
            (Op::Truncate, _) if self.finite => return false,
            (Op::Read | Op::Insert, Some(row)) if self.finite => row.write_json(out),
            _ => self.write_envelope(change, out),
        }
        true
    }

    fn write_envelope(&mut self, change: Change<'_>, out: &mut Vec<u8>) {
        self.named.take_if(|(table, _)| !Arc::ptr_eq(table, change.table()));
        let (_, name) = self.named.get_or_insert_with(|| {
            let mut name = Vec::new();
            write_string(&change.table().name.to_string(), &mut name);
            (change.table().clone(), name)
        });
        for part in [b"{\"op\":\"", change.op().as_str().as_bytes(), b"\",\"table\":", name] {
            out.extend_from_slice(part);
        }
        for (key, row) in [(",\"before\":", change.before()), (",\"after\":", change.after())] {
            out.extend_from_slice(key.as_bytes());
            match row {
                Some(row) => row.write_json(out),
                None => out.extend_from_slice(b"null"),
            }
        }
        out.push(b'}');
    }
}

impl Row<'_> {
    /// Appends the row as one JSON object on one line, without its [`Cell::Unchanged`] cells.
    ///
    /// Numbers keep every digit, JSON columns are embedded unparsed, and arrays nest. All else is a string of the
    /// cell's text, as are `NaN` and the infinities.
    pub fn write_json(self, out: &mut Vec<u8>) {
        out.push(b'{');
        let start = out.len();
        for (column, cell) in self.table().columns.iter().zip(self.cells()) {
            if cell == Cell::Unchanged {
                continue;
            }
            if out.len() > start {
                out.push(b',');
            }
            write_string(&column.name, out);
            out.push(b':');
            match cell.value() {
                Some(text) => write_value(&column.ty, text, out),
                None => out.extend_from_slice(b"null"),
            }
        }
        out.push(b'}');
    }
}

impl Type {
    /// Appends one value of this type as [`Row::write_json`] has it.
    pub fn write_json(&self, text: &str, out: &mut Vec<u8>) {
        write_value(self, text, out);
    }
}

/// A text that does not fit its type, as a step may leave it, becomes a string.
fn write_value(ty: &Type, text: &str, out: &mut Vec<u8>) {
    use Type::{Decimal, Float32, Float64, Int16, Int32, Int64, Money};
    let start = out.len();
    match ty {
        Type::Bool if text == "t" => out.extend_from_slice(b"true"),
        Type::Bool if text == "f" => out.extend_from_slice(b"false"),
        Int16 | Int32 | Int64 | Float32 | Float64 | Decimal(_) | Money { .. } if is_number(text) => {
            out.extend_from_slice(text.as_bytes());
        }
        // A line break in JSON can only be white space.
        Type::Json => out.extend(text.bytes().map(|byte| if matches!(byte, b'\n' | b'\r') { b' ' } else { byte })),
        Type::Array { element, delimiter } => {
            if write_array(element, value::array(text, *delimiter), out).is_err() {
                out.truncate(start);
                write_string(text, out);
            }
        }
        _ => write_string(text, out),
    }
}

fn write_array(element: &Type, tokens: value::Tokens<'_>, out: &mut Vec<u8>) -> Result<(), value::Invalid> {
    let mut first = true;
    for token in tokens {
        let token = token?;
        if !first && token != Token::Close {
            out.push(b',');
        }
        first = token == Token::Open;
        match token {
            Token::Open => out.push(b'['),
            Token::Close => out.push(b']'),
            Token::Null => out.extend_from_slice(b"null"),
            Token::Element(text) => write_value(element, &text, out),
        }
    }
    Ok(())
}

#[inline]
pub(crate) fn write_string(text: &str, out: &mut Vec<u8>) {
    // Without an early exit this scan is vectorized, and most text needs no escape.
    if text.bytes().fold(false, |found, byte| found | (byte < b' ') | (byte == b'"') | (byte == b'\\')) {
        return serde_json::to_writer(out, text).expect("a Vec takes any string");
    }
    out.reserve(text.len() + 2);
    out.push(b'"');
    out.extend_from_slice(text.as_bytes());
    out.push(b'"');
}

/// Whether JSON's grammar has it as a number.
fn is_number(text: &str) -> bool {
    fn after_digits(text: &[u8]) -> Option<&[u8]> {
        let count = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
        (count > 0).then(|| &text[count..])
    }
    let rest = match text.strip_prefix('-').unwrap_or(text).as_bytes() {
        [b'0', rest @ ..] => Some(rest),
        whole => after_digits(whole),
    };
    let rest = match rest {
        Some([b'.', fraction @ ..]) => after_digits(fraction),
        rest => rest,
    };
    match rest {
        Some([b'e' | b'E', b'+' | b'-', exponent @ ..] | [b'e' | b'E', exponent @ ..]) => after_digits(exponent),
        rest => rest,
    }
    .is_some_and(<[u8]>::is_empty)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Batch, Column, TableName};

    fn json(ty: &Type, text: &str) -> String {
        let mut out = Vec::new();
        write_value(ty, text, &mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn numbers_keep_every_digit_and_others_become_strings() {
        for number in ["0", "-0", "1.50", "1e-05", "1.5e+300", "123456789012345678901234567890.000000000000000000001"] {
            assert_eq!(json(&Type::Decimal(None), number), number);
        }
        for other in ["NaN", "Infinity", "-Infinity", "007", "1.", ".5", "1e", "-", "", "1,2"] {
            assert_eq!(json(&Type::Float64, other), format!("\"{other}\""));
        }
    }

    #[test]
    fn json_is_embedded_unparsed_on_one_line() {
        assert_eq!(json(&Type::Json, "{\"a\":1.00,\r\n\"a\":\"\\n\"}"), r#"{"a":1.00,  "a":"\n"}"#);
    }

    #[test]
    fn arrays_nest() {
        let array = |element| Type::Array { element: Box::new(element), delimiter: b',' };
        assert_eq!(json(&array(Type::Float64), "{{1,NULL},{NaN,4}}"), r#"[[1,null],["NaN",4]]"#);
        assert_eq!(json(&array(Type::Text), r#"{"NULL","a\"[",""}"#), r#"["NULL","a\"[",""]"#);
        assert_eq!(json(&array(Type::Bool), "{}"), "[]");
        assert_eq!(json(&array(Type::Bool), "{t,"), r#""{t,""#);
    }

    #[test]
    fn unchanged_is_left_out_and_null_is_not() {
        let columns = ["big", "a\"b", "none"].map(|name| Column::new(name, Type::Text));
        let table = Arc::new(Table::new(TableName::new("s", "t"), columns));
        let (mut batch, mut out) = (Batch::new("log"), Vec::new());
        batch.push(Op::Update, &table, 1, [Cell::Unchanged, "é\n".into(), Cell::Null]).unwrap();
        batch.iter().next().unwrap().after().unwrap().write_json(&mut out);
        assert_eq!(str::from_utf8(&out).unwrap(), r#"{"a\"b":"é\n","none":null}"#);
    }
}
