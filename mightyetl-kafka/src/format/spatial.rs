//! Debezium's encodings of points, PostGIS shapes and pgvector's sparse vectors.

use mightyetl_core::value::{self, Invalid};

use super::json::Json;

/// Appends `(1,2)` with its well-known binary form.
pub(super) fn point(text: &str, out: &mut Vec<u8>) -> Result<(), Invalid> {
    const LITTLE_ENDIAN_POINT: [u8; 5] = [1, 1, 0, 0, 0];
    let read = || {
        let (x, y) = text.strip_prefix('(')?.strip_suffix(')')?.split_once(',')?;
        x.parse::<f64>().ok().zip(y.parse::<f64>().ok())
    };
    let (x, y) = read().ok_or(Invalid("point"))?;
    out.raw("{\"x\":");
    out.float(x);
    out.raw(",\"y\":");
    out.float(y);
    out.raw(",\"wkb\":");
    out.base64(&[&LITTLE_ENDIAN_POINT[..], &x.to_le_bytes(), &y.to_le_bytes()].concat());
    out.raw(",\"srid\":null}");
    Ok(())
}

/// Appends a shape, whose text is its extended well-known binary form in hex.
pub(super) fn geometry(text: &str, out: &mut Vec<u8>, bytes: &mut Vec<u8>) -> Result<(), Invalid> {
    const INVALID: Invalid = Invalid("geometry");
    const HAS_SRID: u32 = 0x2000_0000;
    value::bytes(&format!("\\x{text}"), bytes).map_err(|_| INVALID)?;
    let word = |at: usize| {
        let word = *bytes.get(at..).and_then(<[u8]>::first_chunk).ok_or(INVALID)?;
        Ok(if bytes[0] == 0 { u32::from_be_bytes(word) } else { u32::from_le_bytes(word) })
    };
    let srid = (word(1)? & HAS_SRID != 0).then(|| word(5)).transpose()?;
    out.raw("{\"wkb\":");
    out.base64(bytes);
    out.raw(",\"srid\":");
    out.optional(srid.map(u64::from));
    out.push(b'}');
    Ok(())
}

/// Appends `{1:0.5,3:2}/5`. Kafka Connect writes a map with numbers for keys as an array of pairs.
pub(super) fn sparse_vector(text: &str, out: &mut Vec<u8>) -> Result<(), Invalid> {
    let mut write = || {
        let (entries, dimensions) = text.strip_prefix('{')?.split_once("}/")?;
        out.raw("{\"dimensions\":");
        out.integer(dimensions.parse::<u32>().ok()?);
        out.raw(",\"vector\":[");
        for entry in entries.split_terminator(',') {
            let (index, number) = entry.split_once(':')?;
            out.push(b'[');
            out.integer(index.parse::<u32>().ok()?);
            out.push(b',');
            out.float(number.parse::<f64>().ok()?);
            out.raw("],");
        }
        out.close(b']');
        out.push(b'}');
        Some(())
    };
    write().ok_or(Invalid("sparse vector"))
}
