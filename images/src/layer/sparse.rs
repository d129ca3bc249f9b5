//! Where the data of a sparse tar entry belongs, in GNU tar's own format and in its three PAX formats.

use std::io::{self, Read};

use super::invalid;
use crate::limits;

#[derive(Debug, Default)]
pub struct SparseMap {
    /// The size of the file, with its holes.
    pub size: u64,
    /// The offset and length of each run of data, in the order of the stream.
    pub segments: Vec<(u64, u64)>,
}

/// What an entry's headers have said so far.
#[derive(Default)]
pub struct SparseFields {
    pub name: Option<Vec<u8>>,
    pub size: Option<u64>,
    /// Offsets and lengths in turn.
    pub numbers: Vec<u64>,
    /// Format 1.0 has the map before the file's data, and not in a header.
    map_is_in_data: bool,
}

impl SparseFields {
    /// Takes a PAX record whose key began with `GNU.sparse.`.
    pub fn add_record(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        match key {
            b"name" => self.name = Some(value.to_vec()),
            b"size" | b"realsize" => self.size = Some(number(value)?),
            b"major" if number(value)? > 1 => return Err(invalid("an unknown format of sparse tar entries")),
            b"major" => self.map_is_in_data = number(value)? == 1,
            b"offset" | b"numbytes" => self.numbers.push(number(value)?),
            b"map" => self.numbers = value.split(|byte| *byte == b',').map(number).collect::<Result<_, _>>()?,
            _ => {}
        }
        Ok(())
    }

    /// `None` if the entry is not sparse. Of its `stored` bytes of `data`, only the file's own are left to read.
    pub fn finish(mut self, data: &mut impl Read, mut stored: u64) -> io::Result<Option<SparseMap>> {
        let Some(size) = self.size else { return Ok(None) };
        if self.map_is_in_data {
            let (numbers, map_bytes) = read_map(data)?;
            self.numbers = numbers;
            stored = stored.saturating_sub(map_bytes);
        }
        let (pairs, odd) = self.numbers.as_chunks::<2>();
        let mut end = 0u64;
        let mut data_bytes = 0;
        for [offset, length] in pairs {
            let next = offset.checked_add(*length).filter(|next| *offset >= end && *next <= size);
            end = next.ok_or_else(malformed)?;
            data_bytes += length;
        }
        if !odd.is_empty() || data_bytes != stored {
            return Err(malformed());
        }
        Ok(Some(SparseMap { size, segments: pairs.iter().map(|[offset, length]| (*offset, *length)).collect() }))
    }
}

/// Lines of one number each, padded to whole blocks: how many pairs there are, and then the pairs.
fn read_map(data: &mut impl Read) -> io::Result<(Vec<u64>, u64)> {
    let mut numbers = Vec::new();
    let mut line = Vec::new();
    let mut block = [0; 512];
    for blocks in 1..=limits::ENTRY_HEADER_BYTES / 512 {
        data.read_exact(&mut block)?;
        for byte in block {
            if byte != b'\n' {
                line.push(byte);
                continue;
            }
            numbers.push(number(&std::mem::take(&mut line))?);
            if let [count, pairs @ ..] = &numbers[..]
                && pairs.len() as u64 == count.saturating_mul(2)
            {
                return Ok((pairs.to_vec(), blocks * 512));
            }
        }
    }
    Err(too_long())
}

pub fn too_long() -> io::Error {
    invalid(format!("the map of a sparse file is larger than the limit of {} MiB", limits::ENTRY_HEADER_BYTES >> 20))
}

fn number(text: &[u8]) -> io::Result<u64> {
    str::from_utf8(text).ok().and_then(|text| text.parse().ok()).ok_or_else(malformed)
}

fn malformed() -> io::Error {
    invalid("a malformed map of a sparse file")
}
