//! The keys of an array or object, and its JSON where writing them in turn did not give it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;

use super::charset::Strings;
use super::reader::Cause;
use crate::json::write_string;

/// Up to here, comparing every pair of names is quicker than sorting them.
const FEW: usize = 16;

#[derive(Clone, PartialEq)]
pub(super) enum Key {
    Index(i64),
    /// Bytes of the input.
    Text(Range<usize>),
    /// That of the member which names an object's class.
    Class,
}

impl Key {
    /// To PHP, a string that spells an integer in the usual way is that integer.
    #[inline]
    pub(super) fn of(input: &[u8], text: Range<usize>) -> Self {
        match &input[text.clone()] {
            digits @ ([b'0'] | [b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..]) => {
                str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok()).map_or(Self::Text(text), Self::Index)
            }
            _ => Self::Text(text),
        }
    }
}

/// A key, with the places in the output of its JSON name, which is empty while it seems to be in a list, and its value.
pub(super) struct Member {
    pub(super) key: Key,
    pub(super) name: Range<usize>,
    pub(super) value: Range<usize>,
}

/// Splits a property's key into its owner and its name. A private one is `\0Class\0name`, a protected one `\0*\0name`.
#[inline]
pub(super) fn property(input: &[u8], key: Range<usize>) -> (Option<Range<usize>>, Range<usize>) {
    let [0, rest @ ..] = &input[key.clone()] else { return (None, key) };
    match rest.iter().position(|&byte| byte == 0).map(|length| key.start + 1 + length) {
        Some(end) => (Some(key.start + 1..end), end + 1..key.end),
        None => (None, key),
    }
}

/// Whether no name comes twice. It may reorder `members`.
#[inline]
pub(super) fn are_distinct(members: &mut [Member], out: &[u8]) -> bool {
    let name = |member: &Member| &out[member.name.clone()];
    if members.len() <= FEW {
        // Length and last letter tell most names apart.
        let is_same = |a: &Member, b: &Member| {
            a.name.len() == b.name.len() && out[a.name.end - 2] == out[b.name.end - 2] && name(a) == name(b)
        };
        return members.iter().enumerate().all(|(place, a)| !members[..place].iter().any(|b| is_same(a, b)));
    }
    members.sort_unstable_by_key(name);
    members.windows(2).all(|pair| name(&pair[0]) != name(&pair[1]))
}

/// Writes the array or object that starts at `opening` anew, to its end. Returns whether a key came twice.
#[cold]
pub(super) fn rewrite(
    members: &mut [Member],
    is_object: bool,
    input: &[u8],
    strings: Strings<'_>,
    opening: usize,
    out: &mut Vec<u8>,
) -> Result<bool, Cause> {
    members.sort_unstable_by_key(|member| member.value.start);
    let old = out.split_off(opening);
    let written = |range: &Range<usize>| &old[range.start - opening..range.end - opening];

    // As in PHP, a key keeps its first place and takes its last value.
    let (mut places, mut kept) = (HashMap::new(), Vec::new());
    for member in &*members {
        let (identity, name) = match &member.key {
            Key::Index(index) => ((Some(*index), None), format!("\"{index}\"").into_bytes()),
            Key::Text(text) => ((None, Some(&input[text.clone()])), written(&member.name).to_vec()),
            Key::Class => ((None, None), written(&member.name).to_vec()),
        };
        match places.entry(identity) {
            Entry::Occupied(place) => kept[*place.get()] = (name, member),
            Entry::Vacant(place) => {
                place.insert(kept.len());
                kept.push((name, member));
            }
        }
    }

    if is_object {
        let uses = count_names(&kept);
        for (name, member) in kept.iter_mut().filter(|(name, _)| uses[name] > 1) {
            let Key::Text(key) = &member.key else { continue };
            let (Some(owner), bare) = property(input, key.clone()) else { continue };
            let decode =
                |text| strings.decode(input, text, &mut String::new()).map(String::from).ok_or(Cause::Encoding);
            name.clear();
            write_string(&format!("{}::{}", decode(owner)?, decode(bare)?), name);
        }
    }
    if count_names(&kept).len() < kept.len() {
        return Err(Cause::Clash);
    }

    let is_list = !is_object && kept.iter().zip(0..).all(|((_, member), place)| member.key == Key::Index(place));
    out.push(if is_list { b'[' } else { b'{' });
    for (place, (name, member)) in kept.iter().enumerate() {
        out.extend((place > 0).then_some(b','));
        if !is_list {
            out.extend_from_slice(name);
            out.push(b':');
        }
        out.extend_from_slice(written(&member.value));
    }
    out.push(if is_list { b']' } else { b'}' });
    Ok(kept.len() < members.len())
}

fn count_names(named: &[(Vec<u8>, &Member)]) -> HashMap<Vec<u8>, usize> {
    let mut uses = HashMap::new();
    named.iter().for_each(|(name, _)| *uses.entry(name.clone()).or_default() += 1);
    uses
}
