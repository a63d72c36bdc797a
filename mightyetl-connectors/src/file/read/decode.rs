//! Undoes compression and encoding.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE};
use flate2::read::MultiGzDecoder;

type Bytes = Box<dyn Read + Send>;

/// No UTF-8 has it, so the record that a malformed sequence is in fails the same check in every encoding.
const MALFORMED: u8 = 0xFF;

/// The contents as UTF-8 that is yet to be checked, without a byte order mark.
pub(super) fn decode(mut bytes: Bytes, encoding: Option<&'static Encoding>) -> io::Result<Bytes> {
    let mut head = first_bytes(&mut bytes)?;
    if head.starts_with(b"\x1f\x8b") {
        bytes = Box::new(MultiGzDecoder::new(Cursor::new(head).chain(bytes)));
        head = first_bytes(&mut bytes)?;
    }
    let (encoding, mark) = match (&*head, encoding) {
        (b"PK\x03\x04" | b"\xd0\xcf\x11\xe0", _) => {
            return Err(io::Error::other("it is a spreadsheet or a ZIP archive, so save or unpack it as CSV"));
        }
        (b"\xff\xfe\0\0" | b"\0\0\xfe\xff", _) => return Err(io::Error::other("it is UTF-32, so save it as UTF-8")),
        _ if let Some(marked) = Encoding::for_bom(&head) => marked,
        (_, Some(encoding)) => (encoding, 0),
        ([1..=255, 0, ..], None) => (UTF_16LE, 0),
        ([0, 1..=255, ..], None) => (UTF_16BE, 0),
        _ => (UTF_8, 0),
    };
    let bytes = Box::new(Cursor::new(head.split_off(mark)).chain(bytes));
    if encoding == UTF_8 {
        return Ok(bytes);
    }
    let decoder = Some(encoding.new_decoder_without_bom_handling());
    Ok(Box::new(Transcoded { bytes: BufReader::with_capacity(32 << 10, bytes), decoder }))
}

fn first_bytes(bytes: &mut Bytes) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    bytes.take(4).read_to_end(&mut head)?;
    Ok(head)
}

/// Unlike the usual adapters, it does not replace bad bytes with a valid character.
struct Transcoded {
    bytes: BufReader<Bytes>,
    /// `None` at the end.
    decoder: Option<Decoder>,
}

impl Read for Transcoded {
    /// `out` must have room for a character and one byte more.
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while let Some(decoder) = &mut self.decoder {
            let (input, room) = (self.bytes.fill_buf()?, out.len() - 1);
            let last = input.is_empty();
            let (result, read, mut written) = decoder.decode_to_utf8_without_replacement(input, &mut out[..room], last);
            self.bytes.consume(read);
            match result {
                DecoderResult::Malformed(..) => {
                    out[written] = MALFORMED;
                    written += 1;
                }
                DecoderResult::InputEmpty if last => self.decoder = None,
                _ => {}
            }
            if written > 0 {
                return Ok(written);
            }
        }
        Ok(0)
    }
}
