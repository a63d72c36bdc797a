//! Types by their names in SQL, and which of them hold each other's values.

use mightyetl_core::Type;

/// Types whose values are text that is passed on as it is, or that have an encoding of their own.
const OTHERS: [&str; 20] = [
    "hstore",
    "point",
    "geometry",
    "geography",
    "vector",
    "halfvec",
    "sparsevec",
    "xml",
    "ltree",
    "tsvector",
    "citext",
    "inet",
    "cidr",
    "macaddr",
    "int4range",
    "int8range",
    "numrange",
    "daterange",
    "tsrange",
    "tstzrange",
];

/// Reads a name such as `timestamp(3) with time zone` or `numeric(10,2)[]`.
pub(super) fn named(name: &str) -> Option<Type> {
    let name = name.trim().to_lowercase();
    if let Some(element) = name.strip_suffix("[]") {
        return Some(Type::Array { element: named(element.trim_end_matches("[]"))?.into(), delimiter: b',' });
    }
    let (name, sizes) = match name.split_once('(') {
        Some((name, rest)) => rest.split_once(')').map(|(sizes, end)| (format!("{}{end}", name.trim_end()), sizes))?,
        None => (name.clone(), ""),
    };
    let name = name.rsplit('.').next()?;
    if OTHERS.contains(&name) {
        return Some(Type::Other(name.into()));
    }
    let sizes = sizes.split_terminator(',').map(|size| size.trim().parse().ok()).collect::<Option<Vec<i32>>>()?;
    let precision = |default| sizes.first().map_or(Some(default), |&it| u8::try_from(it).ok().filter(|&it| it <= 6));
    let length = sizes.first().and_then(|&length| length.try_into().ok());
    Some(match name {
        "text" | "string" | "varchar" | "character varying" | "char" | "character" | "bpchar" | "name" => Type::Text,
        "boolean" | "bool" => Type::Bool,
        "smallint" | "int2" | "int16" => Type::Int16,
        "integer" | "int" | "int4" | "int32" => Type::Int32,
        "bigint" | "int8" | "int64" | "oid" => Type::Int64,
        "real" | "float4" | "float32" => Type::Float32,
        "double precision" | "double" | "float" | "float8" | "float64" => Type::Float64,
        "numeric" | "decimal" | "number" => Type::Decimal(match sizes[..] {
            [] => None,
            [precision] => Some((precision.try_into().ok()?, 0)),
            [precision, scale] => Some((precision.try_into().ok()?, scale.try_into().ok()?)),
            _ => return None,
        }),
        "money" => Type::Money { scale: precision(2)? },
        "bytea" | "bytes" | "binary" | "varbinary" | "blob" => Type::Bytes,
        "bit" => Type::Bits { length: length.or(Some(1)), varying: false },
        "varbit" | "bit varying" => Type::Bits { length, varying: true },
        "date" => Type::Date,
        "time" | "time without time zone" => Type::Time { precision: precision(6)? },
        "timetz" | "time with time zone" => Type::TimeTz,
        "timestamp" | "timestamp without time zone" => Type::Timestamp { precision: precision(6)? },
        // MySQL's has no fraction unless one is declared.
        "datetime" => Type::Timestamp { precision: precision(0)? },
        "timestamptz" | "timestamp with time zone" => Type::TimestampTz { precision: precision(6)? },
        "json" | "jsonb" => Type::Json,
        "uuid" => Type::Uuid,
        _ if name.starts_with("interval") => Type::Interval,
        _ => return None,
    })
}

/// A name for a type that is known, and not only inferred. Targets tell the two apart by whether there is one.
pub(super) fn name(ty: &Type) -> String {
    match ty {
        Type::Bool => "boolean".into(),
        Type::Int16 => "smallint".into(),
        Type::Int32 => "integer".into(),
        Type::Int64 => "bigint".into(),
        Type::Float32 => "real".into(),
        Type::Float64 => "double precision".into(),
        Type::Decimal(Some((precision, scale))) => format!("numeric({precision},{scale})"),
        Type::Decimal(None) => "numeric".into(),
        Type::Money { .. } => "money".into(),
        Type::Bytes => "bytea".into(),
        Type::Bits { length: Some(length), varying: false } => format!("bit({length})"),
        Type::Bits { .. } => "bit varying".into(),
        Type::Date => "date".into(),
        Type::Time { precision } => format!("time({precision}) without time zone"),
        Type::TimeTz => "time with time zone".into(),
        Type::Timestamp { precision } => format!("timestamp({precision}) without time zone"),
        Type::TimestampTz { precision } => format!("timestamp({precision}) with time zone"),
        Type::Interval => "interval".into(),
        Type::Json => "json".into(),
        Type::Uuid => "uuid".into(),
        Type::Array { element, .. } => name(element) + "[]",
        Type::Other(name) => name.clone(),
        _ => "text".into(),
    }
}

/// A type that holds the values of both, or else the newer, which a target may refuse to follow.
pub(super) fn merged(old: &Type, new: &Type) -> Type {
    use Type::{Array, Decimal, Enum, Int16, Int32, Int64, Time, Timestamp, TimestampTz};
    match (old, new) {
        (Int32 | Int64 | Decimal(None), Int16 | Int32) | (Decimal(None), Int64 | Decimal(_)) => old.clone(),
        (Decimal(Some(_)), Int16 | Int32 | Int64) => Decimal(None),
        (&Decimal(Some((old_precision, old_scale))), &Decimal(Some((precision, scale)))) => {
            let whole = |precision: u16, scale: i16| i32::from(precision) - i32::from(scale);
            let (whole, scale) = (whole(old_precision, old_scale).max(whole(precision, scale)), old_scale.max(scale));
            Decimal((whole + i32::from(scale)).try_into().ok().map(|precision| (precision, scale)))
        }
        (Time { precision: a }, Time { precision: b })
        | (Timestamp { precision: a }, Timestamp { precision: b })
        | (TimestampTz { precision: a }, TimestampTz { precision: b })
            if a > b =>
        {
            old.clone()
        }
        (Enum { labels: old }, Enum { labels }) => {
            Enum { labels: labels.iter().chain(old.iter().filter(|it| !labels.contains(it))).cloned().collect() }
        }
        (Array { element: old, .. }, Array { element, delimiter }) => {
            Array { element: merged(old, element).into(), delimiter: *delimiter }
        }
        _ => new.clone(),
    }
}
