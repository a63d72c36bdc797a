//! The one pass over a body, which checks it and writes its stored text.
//!
//! Bad JSON anywhere outranks a bad record, so only bad JSON ends the pass: any other refusal waits for the end.
//! The tokens come from jiter because serde_json gives no number as it was written, and recurses for each level.

use jiter::{Jiter, JiterError, Peek};
use unicode_properties::{GeneralCategory, UnicodeGeneralCategory};

use super::names::Names;
use super::{Admitted, Code, Refusal, text};
use crate::steps::edit::{self, Edit};
use crate::{ErrorKind, Rules};

const MOST_DEPTH: usize = 1000;
const MOST_NUMBER_LENGTH: usize = 1000;
const MOST_NAME_LENGTH: usize = 50_000;
const MOST_STRING_LENGTH: usize = 20_000_000;
const MOST_ID_LENGTH: usize = 256;

type Result<T = ()> = std::result::Result<T, Refusal>;

pub(super) fn read(body: &[u8], max_records: usize, rules: &Rules) -> Result<Admitted> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let body = str::from_utf8(body)
        .map_err(|error| invalid_json(format_args!("it is not UTF-8 at byte {}", error.valid_up_to())))?;
    let reader = Reader {
        body,
        json: Jiter::new(body.as_bytes()),
        rules,
        out: String::with_capacity(body.len()),
        response: String::new(),
        names: Names::default(),
        upper_names: Names::default(),
        open: Vec::new(),
        scratch: String::new(),
        index: 0,
        refusal: None,
    };
    reader.batch(max_records)
}

struct Reader<'a> {
    body: &'a str,
    json: Jiter<'a>,
    rules: &'a Rules,
    out: String,
    response: String,
    /// The names of the record and of the objects open in it, as they were sent.
    names: Names,
    /// The names of the record, as they are stored.
    upper_names: Names,
    open: Vec<Container>,
    scratch: String,
    /// The record being read.
    index: usize,
    refusal: Option<Refusal>,
}

#[derive(Clone, Copy)]
enum Container {
    Array,
    Object { first_name: usize },
}

impl Reader<'_> {
    fn batch(mut self, max_records: usize) -> Result<Admitted> {
        if self.json.peek().map_err(syntax)? != Peek::Array {
            return Err(invalid_json("it does not start with `[`"));
        }
        let mut bounds = vec![0];
        let mut next = self.json.known_array().map_err(syntax)?;
        while let Some(peek) = next {
            if self.index == max_records {
                let cause = format!("the batch has more than {max_records} records; send smaller batches");
                self.refusal = Some(Refusal::new(Code::BatchTooLarge, cause));
            }
            self.element(peek).map_err(|refusal| refusal.in_record(self.index))?;
            match self.refusal {
                None => bounds.push(self.out.len()),
                Some(_) => self.out.clear(),
            }
            self.index += 1;
            next = self.json.array_step().map_err(syntax)?;
        }
        self.json.finish().map_err(syntax)?;
        self.refusal.map_or(Ok(Admitted { text: self.out, bounds, response: self.response }), Err)
    }

    fn element(&mut self, peek: Peek) -> Result {
        if peek == Peek::Object {
            return self.record();
        }
        self.refuse("a record is not an object");
        self.compact(peek, 1)
    }

    fn record(&mut self) -> Result {
        let (start, mut has_id) = (self.out.len(), false);
        let mut next = self.json.known_object().map_err(syntax)?;
        while let Some(name) = next {
            check_length("name", name, MOST_NAME_LENGTH)?;
            let is_id = name == "id";
            has_id |= is_id;
            self.names.push(|names| names.push_str(name));
            let upper = self.upper_names.push(|names| edit::upper(name, names));
            self.out.push_str(upper);
            self.out.push(':');
            let first_rule = self.rules.first_for(upper);
            self.member(is_id, first_rule)?;
            self.out.push(',');
            next = self.json.next_key().map_err(syntax)?;
        }
        // Names that differ in upper case differ as they are, so a good record is searched once.
        if self.upper_names.repeat(0) {
            self.check_names(0)?;
            self.refuse("two names of a record are the same in upper case");
        }
        self.names.truncate(0);
        self.upper_names.truncate(0);
        if !has_id {
            self.refuse("a record has no `id`");
        }
        if self.out.as_bytes()[start..].contains(&0) {
            self.refuse("a record holds U+0000, which a database cannot store as text");
        }
        Ok(())
    }

    /// Appends the value of one of a record's members.
    fn member(&mut self, is_id: bool, first_rule: Option<usize>) -> Result {
        let (peek, start) = (self.json.peek().map_err(syntax)?, self.out.len());
        if peek == Peek::String {
            let text = self.json.known_str().map_err(syntax)?;
            check_length("string", text, MOST_STRING_LENGTH)?;
            self.out.push_str(text);
        } else {
            self.compact(peek, 2)?;
        }
        if is_id {
            self.id(peek, start);
        }
        if let Some(first_rule) = first_rule
            && peek != Peek::Null
            && self.refusal.is_none()
        {
            self.apply_rules(first_rule, peek, start);
        }
        Ok(())
    }

    fn id(&mut self, peek: Peek, start: usize) {
        let id = &self.out[start..];
        match if peek == Peek::String { check_id(id) } else { Err("an `id` is not a string") } {
            Ok(()) if self.refusal.is_some() => {}
            Ok(()) => self.response.extend([if self.index == 0 { "Processed: " } else { "\nProcessed: " }, id]),
            Err(cause) => self.refuse(cause),
        }
    }

    fn apply_rules(&mut self, first_rule: usize, peek: Peek, start: usize) {
        let (column, mut edits) = self.rules.starting_at(first_rule);
        let applied = match peek {
            // A rule that checks or hides a value must not be got round by wrapping the value.
            Peek::Array | Peek::Object if edits.all(Edit::is_case) => Ok(()),
            Peek::Array | Peek::Object => Err(crate::Error::record("the value is an object or an array")),
            _ => edits.try_for_each(|edit| edit.replace(&mut self.out, start, &mut self.scratch)),
        };
        if let Err(error) = applied {
            let code = if error.kind() == ErrorKind::Record { Code::InvalidRecord } else { Code::InternalError };
            let cause = format_args!("the rule for `{column}` fails: {}", error.cause());
            self.refusal = Some(Refusal::new(code, cause).in_record(self.index));
        }
    }

    /// Appends any value as compact JSON, without recursion. It is inside `depth` containers.
    fn compact(&mut self, peek: Peek, depth: usize) -> Result {
        let mut next = Some(peek);
        loop {
            match next {
                Some(Peek::Array | Peek::Object) if depth + self.open.len() == MOST_DEPTH => {
                    return Err(invalid_json(format_args!("it nests more than {MOST_DEPTH} deep")));
                }
                Some(Peek::Array) => {
                    self.open.push(Container::Array);
                    self.out.push('[');
                    next = self.json.known_array().map_err(syntax)?;
                    continue;
                }
                Some(Peek::Object) => {
                    self.open.push(Container::Object { first_name: self.names.len() });
                    self.out.push('{');
                    next = self.nested_name(true)?;
                    continue;
                }
                Some(scalar) => self.scalar(scalar)?,
                None => self.close()?,
            }
            next = match self.open.last() {
                None => return Ok(()),
                Some(Container::Array) => self.json.array_step().map_err(syntax)?.inspect(|_| self.out.push(',')),
                Some(Container::Object { .. }) => self.nested_name(false)?,
            };
        }
    }

    /// Appends the next name of the innermost object, if it has one, and peeks at its value.
    fn nested_name(&mut self, is_first: bool) -> Result<Option<Peek>> {
        let name = if is_first { self.json.known_object() } else { self.json.next_key() };
        let Some(name) = name.map_err(syntax)? else { return Ok(None) };
        check_length("name", name, MOST_NAME_LENGTH)?;
        self.names.push(|names| names.push_str(name));
        self.out.extend((!is_first).then_some(','));
        text::quoted(name, &mut self.out);
        self.out.push(':');
        self.json.peek().map(Some).map_err(syntax)
    }

    fn close(&mut self) -> Result {
        if let Some(Container::Object { first_name }) = self.open.pop() {
            self.check_names(first_name)?;
            self.names.truncate(first_name);
            self.out.push('}');
        } else {
            self.out.push(']');
        }
        Ok(())
    }

    fn scalar(&mut self, peek: Peek) -> Result {
        let start = self.json.current_index();
        match peek {
            Peek::String => {
                let text = self.json.known_str().map_err(syntax)?;
                check_length("string", text, MOST_STRING_LENGTH)?;
                text::quoted(text, &mut self.out);
            }
            Peek::Null => {
                self.json.known_null().map_err(syntax)?;
                self.out.push_str("null");
            }
            Peek::True | Peek::False => {
                self.out.push_str(if self.json.known_bool(peek).map_err(syntax)? { "true" } else { "false" });
            }
            _ => {
                let length = self.json.known_number_bytes(peek).map_err(syntax)?.len();
                let token = &self.body[start..start + length];
                check_length("number", token, MOST_NUMBER_LENGTH)?;
                text::number(token, &mut self.out);
            }
        }
        Ok(())
    }

    fn check_names(&self, first: usize) -> Result {
        if self.names.repeat(first) { Err(invalid_json("an object has the same name twice")) } else { Ok(()) }
    }

    /// Notes that this record is bad, unless the batch is refused already.
    #[cold]
    fn refuse(&mut self, cause: &str) {
        self.refusal.get_or_insert_with(|| Refusal::new(Code::InvalidRecord, cause).in_record(self.index));
    }
}

/// An id goes into a line of the response, so it may hold nothing that breaks or disguises one.
fn check_id(id: &str) -> std::result::Result<(), &'static str> {
    use GeneralCategory::{Control, Format, LineSeparator, ParagraphSeparator};
    let is_hidden = |c: char| match c.is_ascii() {
        true => c.is_ascii_control(),
        false => matches!(c.general_category(), Control | Format | LineSeparator | ParagraphSeparator),
    };
    if id.is_empty() || (id.len() > MOST_ID_LENGTH && id.chars().count() > MOST_ID_LENGTH) {
        Err("an `id` is empty or has more than 256 characters")
    } else if id.starts_with(char::is_whitespace) || id.ends_with(char::is_whitespace) {
        Err("an `id` starts or ends with white space")
    } else if id.contains(is_hidden) {
        Err("an `id` holds a control character, a format character or a line break")
    } else {
        Ok(())
    }
}

/// Lengths are in UTF-16 code units, as Java counts them.
#[inline]
fn check_length(what: &str, text: &str, most: usize) -> Result {
    if text.len() > most && text.encode_utf16().count() > most {
        return Err(invalid_json(format_args!("a {what} has more than {most} characters")));
    }
    Ok(())
}

#[cold]
fn syntax(error: JiterError) -> Refusal {
    invalid_json(format_args!("{} at byte {}", error.error_type, error.index))
}

#[cold]
fn invalid_json(fault: impl std::fmt::Display) -> Refusal {
    Refusal::new(Code::InvalidJson, format_args!("the body is not a valid JSON array: {fault}"))
}
