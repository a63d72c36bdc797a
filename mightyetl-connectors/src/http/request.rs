//! A request with `{{ field }}` placeholders, each escaped for its place.

use std::collections::BTreeMap;

use mightyetl_core::{Error, Part, Result, Row, Template};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use reqwest::Url;
use reqwest::header::{CONTENT_LENGTH, HOST, HeaderName, HeaderValue, TRANSFER_ENCODING};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Method, Request};

/// All but RFC 3986's unreserved characters.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// Servers commonly refuse far less.
const LONGEST_URL: usize = 32 << 10;

/// A piece of a URL, a header or a body. A number is the index of a field.
enum Piece {
    Text(String),
    Field(usize),
    /// A JSON value of the field's own type, in place of a string that is only that field.
    Typed(usize),
}

pub(super) struct RequestTemplate {
    method: Method,
    /// The URL up to its first field, which settles the server.
    pub(super) home: Url,
    /// Each field once, in the order of a lookup's values.
    pub(super) fields: Vec<String>,
    url: Vec<Piece>,
    headers: Vec<(HeaderName, Vec<Piece>)>,
    body: Option<Vec<Piece>>,
}

impl RequestTemplate {
    pub(super) fn new(
        method: Method,
        url: &SecretString,
        headers: &BTreeMap<String, SecretString>,
        body: Option<&Value>,
    ) -> Result<Self> {
        let mut fields = Vec::new();
        let url = url.expose_secret().trim();
        let url = pieces(url.split('#').next().unwrap_or(url), &mut fields).map_err(|error| error.context("`url`"))?;
        let home = home(&url)?;
        let headers = headers.iter().map(|(name, value)| header(name, value.expose_secret(), &mut fields));
        let headers = headers.collect::<Result<_>>()?;
        let body = match body {
            None => None,
            Some(_) if method == Method::Get => {
                return Err(Error::config("a GET has no `body`").with_remedy("remove it, or set `method` to POST"));
            }
            Some(body @ (Value::Object(_) | Value::Array(_))) => {
                let mut out = Vec::new();
                json_pieces(body, &mut fields, &mut out).map_err(|error| error.context("`body`"))?;
                Some(out)
            }
            Some(_) => {
                return Err(Error::config("`body` is neither keys with values nor a list")
                    .with_remedy(r#"write it as such, without quotes around it: { id: "{{ id }}" }"#));
            }
        };
        Ok(Self { method, home, fields, url, headers, body })
    }

    /// The request of a source or a target, which has no record to fill fields from.
    pub(super) fn fixed(&self) -> Result<Request> {
        match self.fields.first() {
            None => Ok(self.render(None)?.expect("only a field can be NULL")),
            Some(field) => Err(Error::config(format!("there is no incoming record to fill `{{{{ {field} }}}}` from"))
                .with_remedy("use fields only in a later `extract` entry, and ${NAME} for the environment")),
        }
    }

    /// The request for a lookup's values. `None` if one in the URL or in a header is NULL, which matches nothing.
    pub(super) fn render(&self, values: Option<Row<'_>>) -> Result<Option<Request>> {
        let value = |field: usize| values?.cell(field).value();
        let Some(url) = self.render_url(value)? else { return Ok(None) };
        let mut request = Request::new(self.method, url);
        for (name, pieces) in &self.headers {
            let texts = pieces.iter().map(|piece| match piece {
                Piece::Text(text) => Some(text.as_str()),
                Piece::Field(field) | Piece::Typed(field) => value(*field),
            });
            let Some(text) = texts.collect::<Option<String>>() else { return Ok(None) };
            let mut value = HeaderValue::from_bytes(text.as_bytes()).map_err(|_| {
                Error::record(format!("a value for the header `{name}` has a line break or a control character"))
                    .with_remedy("send it in the URL or the body instead")
            })?;
            value.set_sensitive(true);
            request.headers.insert(name, value);
        }
        request.body = self.body.as_ref().map(|body| render_body(body, values)).transpose()?.map(Into::into);
        Ok(Some(request))
    }

    fn render_url<'v>(&self, value: impl Fn(usize) -> Option<&'v str>) -> Result<Option<Url>> {
        let (mut url, mut in_path) = (String::new(), Vec::new());
        for piece in &self.url {
            match piece {
                Piece::Text(text) => url.push_str(text),
                Piece::Field(field) | Piece::Typed(field) => {
                    let Some(value) = value(*field) else { return Ok(None) };
                    in_path.extend((!url.contains('?')).then_some((url.len(), *field)));
                    url.extend(utf8_percent_encode(value, RESERVED));
                }
            }
        }
        if url.len() > LONGEST_URL {
            return Err(Error::record("the URL is longer than 32 KiB").with_remedy("send long values in a `body`"));
        }
        // No escape keeps `..` from meaning the parent, and some servers decode a slash before they look for it.
        for (at, field) in in_path {
            let start = url[..at].rfind('/').map_or(0, |slash| slash + 1);
            let segment = url[start..].split(['/', '?']).next().unwrap_or_default();
            let segment = percent_decode_str(segment).decode_utf8_lossy();
            if matches!(&*segment, "" | ".") || segment.split(['/', '\\']).any(|part| part == "..") {
                return Err(Error::record("a value that is empty, `.` or `..` would change the URL's path")
                    .in_column(&self.fields[field])
                    .with_remedy("filter such records out, or send the value in the query"));
            }
        }
        let url = Url::parse(&url).ok().filter(|url| url.origin() == self.home.origin());
        url.map(Some).ok_or_else(|| Error::record("the record's values make no valid URL"))
    }
}

fn pieces(text: &str, fields: &mut Vec<String>) -> Result<Vec<Piece>> {
    let template = Template::parse(text)?;
    let pieces = template.parts().map(|part| match part {
        Part::Text(text) => Piece::Text(text.into()),
        Part::Field(name) => Piece::Field(fields.iter().position(|known| known == name).unwrap_or_else(|| {
            fields.push(name.into());
            fields.len() - 1
        })),
    });
    Ok(pieces.collect())
}

fn home(url: &[Piece]) -> Result<Url> {
    let start = match url.first() {
        Some(Piece::Text(text)) => text.as_str(),
        _ => "",
    };
    let rest = start.split_once("://").map(|(_, rest)| rest.trim_start_matches(['/', '\\']));
    if url.iter().any(|piece| !matches!(piece, Piece::Text(_))) && !rest.is_some_and(|rest| rest.contains(['/', '?'])) {
        return Err(Error::config("a field in `url` comes before the path, so a record could choose the server")
            .with_remedy("write the scheme, the host and the port out, and put fields after a `/`"));
    }
    match Url::parse(start) {
        Ok(url) if !url.username().is_empty() || url.password().is_some() => {
            Err(Error::config("`url` has a user or a password in it")
                .with_remedy("move them to `auth: { basic: { user: USER, password: PASSWORD } }`"))
        }
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url),
        _ => Err(Error::config("`url` is not an HTTP address").with_remedy("write it as https://host/path")),
    }
}

fn header(name: &str, value: &str, fields: &mut Vec<String>) -> Result<(HeaderName, Vec<Piece>)> {
    let name = HeaderName::try_from(name).map_err(|_| {
        Error::config("a key of `headers` is not a header's name").with_remedy("write each as `X-Name: value`")
    })?;
    let pieces = pieces(value.trim(), fields).map_err(|error| error.context(format!("the header `{name}`")))?;
    let has_field = pieces.iter().any(|piece| !matches!(piece, Piece::Text(_)));
    let problem = if name == CONTENT_LENGTH || name == TRANSFER_ENCODING {
        "cannot be set"
    } else if name == HOST && has_field {
        "cannot have a field"
    } else if HeaderValue::from_bytes(value.trim().as_bytes()).is_err() {
        "has a line break or a control character"
    } else {
        return Ok((name, pieces));
    };
    Err(Error::config(format!("the header `{name}` {problem}")).with_remedy("remove it"))
}

fn json_pieces(value: &Value, fields: &mut Vec<String>, out: &mut Vec<Piece>) -> Result<()> {
    let text = |text: &str| Piece::Text(text.into());
    match value {
        Value::String(template) => match &pieces(template, fields)?[..] {
            [Piece::Field(field)] => out.push(Piece::Typed(*field)),
            pieces => {
                out.push(text("\""));
                out.extend(pieces.iter().map(|piece| match piece {
                    Piece::Text(literal) => Piece::Text(escaped(literal)),
                    Piece::Field(field) | Piece::Typed(field) => Piece::Field(*field),
                }));
                out.push(text("\""));
            }
        },
        Value::Array(items) => {
            out.push(text("["));
            for (index, item) in items.iter().enumerate() {
                out.extend((index > 0).then(|| text(",")));
                json_pieces(item, fields, out)?;
            }
            out.push(text("]"));
        }
        Value::Object(members) => {
            out.push(text("{"));
            for (index, (key, member)) in members.iter().enumerate() {
                out.push(Piece::Text(format!("{}\"{}\":", if index > 0 { "," } else { "" }, escaped(key))));
                json_pieces(member, fields, out)?;
            }
            out.push(text("}"));
        }
        scalar => out.push(Piece::Text(scalar.to_string())),
    }
    Ok(())
}

fn render_body(pieces: &[Piece], values: Option<Row<'_>>) -> Result<String> {
    let mut json = b"{}".to_vec();
    if let Some(values) = values {
        json.clear();
        values.write_json(&mut json);
    }
    let typed: BTreeMap<String, &RawValue> =
        serde_json::from_slice(&json).map_err(|_| Error::record("a JSON column holds text that is not JSON"))?;
    let mut body = String::new();
    for piece in pieces {
        match (piece, values) {
            (Piece::Text(text), _) => body.push_str(text),
            (Piece::Field(field), Some(values)) => body.push_str(&escaped(values.cell(*field).value().unwrap_or(""))),
            (Piece::Typed(field), Some(values)) => {
                body.push_str(typed.get(&values.table().columns[*field].name).map_or("null", |value| value.get()));
            }
            (_, None) => {}
        }
    }
    Ok(body)
}

/// Text as it stands between the quotes of a JSON string.
fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}
