//! The entries of a tar stream. The tar crate's own reader takes extended headers of any size into memory.

use std::io::{self, Read};

use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

use super::sparse::{self, SparseFields, SparseMap};
use super::{PAX_XATTR_PREFIX, invalid};
use crate::limits;

const BLOCK: u64 = 512;

#[derive(Debug)]
pub struct Entry {
    pub kind: EntryType,
    pub path: Vec<u8>,
    pub link: Vec<u8>,
    /// The bytes of data in the stream.
    pub size: u64,
    pub sparse: Option<SparseMap>,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// Seconds and nanoseconds.
    pub modified: (i64, u32),
    /// Major and minor.
    pub device: (u32, u32),
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

/// Yields entries, and reads as the data of the latest one.
pub struct Entries<R> {
    input: R,
    data_left: u64,
    padding: u64,
}

impl<R: Read> Entries<R> {
    pub fn new(input: R) -> Self {
        Self { input, data_left: 0, padding: 0 }
    }

    pub fn input(&mut self) -> &mut R {
        &mut self.input
    }

    /// Gives up the latest entry's data, and returns how many bytes of input the caller must pass over.
    pub fn leave_data(&mut self) -> u64 {
        std::mem::take(&mut self.data_left).saturating_add(std::mem::take(&mut self.padding))
    }

    pub fn next(&mut self) -> io::Result<Option<Entry>> {
        let mut long_path = None;
        let mut long_link = None;
        let mut pax = Vec::new();
        // Each kind of extended header comes once at most before its entry.
        for _ in 0..8 {
            let Some(header) = self.header()? else { return Ok(None) };
            let size = number(&header.as_old().size)?.try_into().map_err(|_| invalid("a negative size"))?;
            self.expect_data(size);
            match header.entry_type() {
                EntryType::GNULongName => long_path = Some(until_nul(self.extension()?)),
                EntryType::GNULongLink => long_link = Some(until_nul(self.extension()?)),
                EntryType::XHeader => pax = self.extension()?,
                EntryType::XGlobalHeader => drop(self.extension()?),
                _ => {
                    let mut entry = Entry::new(&header, size, long_path, long_link)?;
                    let mut sparse = entry.apply_pax(&pax)?;
                    if entry.kind == EntryType::GNUSparse {
                        sparse = self.gnu_sparse_fields(&header)?;
                        entry.kind = EntryType::Regular;
                    }
                    if let Some(name) = sparse.name.take() {
                        entry.path = name;
                    }
                    if entry.kind == EntryType::Regular && entry.path.ends_with(b"/") {
                        entry.kind = EntryType::Directory;
                    }
                    if matches!(entry.kind.as_byte(), b'1'..=b'6') {
                        entry.size = 0;
                    }
                    self.expect_data(entry.size);
                    if entry.kind == EntryType::Regular {
                        entry.sparse = sparse.finish(self, entry.size)?;
                        entry.size = self.data_left;
                    }
                    return Ok(Some(entry));
                }
            }
        }
        Err(invalid("too many extended tar headers in a row"))
    }

    fn expect_data(&mut self, size: u64) {
        self.data_left = size;
        self.padding = size.wrapping_neg() % BLOCK;
    }

    /// The map begins in the header, and goes on in blocks between the header and the data.
    fn gnu_sparse_fields(&mut self, header: &Header) -> io::Result<SparseFields> {
        let unsigned = |field: &[u8]| u64::try_from(number(field)?).map_err(|_| invalid("a negative size"));
        let gnu = header.as_gnu().ok_or_else(|| invalid("a sparse entry that is not in GNU tar's format"))?;
        let mut fields = SparseFields::default();
        fields.size = Some(unsigned(&gnu.realsize)?);
        let mut add = |segments: &[GnuSparseHeader]| {
            for segment in segments.iter().take_while(|segment| !segment.is_empty()) {
                fields.numbers.extend([unsigned(&segment.offset)?, unsigned(&segment.numbytes)?]);
            }
            io::Result::Ok(())
        };
        add(&gnu.sparse)?;
        let mut goes_on = gnu.is_extended();
        for _ in 0..limits::ENTRY_HEADER_BYTES / BLOCK {
            if !goes_on {
                return Ok(fields);
            }
            let mut block = GnuExtSparseHeader::new();
            self.input.read_exact(block.as_mut_bytes())?;
            add(block.sparse())?;
            goes_on = block.is_extended();
        }
        Err(sparse::too_long())
    }

    /// Some builders end the stream right after the last entry's data, with no padding or end marker.
    fn header(&mut self) -> io::Result<Option<Header>> {
        io::copy(self, &mut io::sink())?;
        let padding = self.leave_data() as usize;
        let mut bytes = Vec::with_capacity(padding + BLOCK as usize);
        self.input.by_ref().take(padding as u64 + BLOCK).read_to_end(&mut bytes)?;
        let block = bytes.get(padding..).unwrap_or_default();
        if block.iter().all(|byte| *byte == 0) {
            return Ok(None);
        }
        if block.len() < BLOCK as usize {
            return Err(invalid("not a tar stream, or one that ends inside a header"));
        }
        let header = Header::from_byte_slice(block);
        let summed = || block[..148].iter().chain(b"        ").chain(&block[156..]);
        let sums: [i64; 2] = [summed().map(|b| i64::from(*b)).sum(), summed().map(|b| i64::from(*b as i8)).sum()];
        if !number(&header.as_old().cksum).is_ok_and(|stated| sums.contains(&stated)) {
            return Err(invalid("not a tar stream, or a damaged one: a header has the wrong checksum"));
        }
        Ok(Some(header.clone()))
    }

    fn extension(&mut self) -> io::Result<Vec<u8>> {
        if self.data_left > limits::ENTRY_HEADER_BYTES {
            let size = self.data_left;
            let limit = limits::ENTRY_HEADER_BYTES;
            return Err(invalid(format!("an extended tar header has {size} bytes, and the limit is {limit}")));
        }
        let mut data = Vec::new();
        self.read_to_end(&mut data)?;
        Ok(data)
    }
}

impl<R: Read> Read for Entries<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.data_left.min(buffer.len() as u64) as usize;
        if wanted == 0 {
            return Ok(0);
        }
        let count = self.input.read(&mut buffer[..wanted])?;
        if count == 0 {
            return Err(invalid("the tar stream ends inside an entry"));
        }
        self.data_left -= count as u64;
        Ok(count)
    }
}

impl Entry {
    fn new(header: &Header, size: u64, path: Option<Vec<u8>>, link: Option<Vec<u8>>) -> io::Result<Self> {
        let old = header.as_old();
        let kind = header.entry_type();
        let small = |field: &[u8]| u32::try_from(number(field)?).map_err(|_| invalid("a tar field is out of range"));
        let device = match kind {
            EntryType::Char | EntryType::Block => {
                (small(&header.as_bytes()[329..337])?, small(&header.as_bytes()[337..345])?)
            }
            _ => (0, 0),
        };
        Ok(Self {
            kind,
            path: path.unwrap_or_else(|| header.path_bytes().into_owned()),
            link: link.unwrap_or_else(|| header.link_name_bytes().unwrap_or_default().into_owned()),
            size,
            sparse: None,
            mode: small(&old.mode)? & 0o7777,
            uid: small(&old.uid)?,
            gid: small(&old.gid)?,
            modified: (number(&old.mtime)?, 0),
            device,
            xattrs: Vec::new(),
        })
    }

    /// Each record is `LENGTH key=value\n`, where the length counts the whole record and the value is any bytes.
    fn apply_pax(&mut self, mut records: &[u8]) -> io::Result<SparseFields> {
        let mut sparse = SparseFields::default();
        let malformed = || invalid("a malformed PAX record");
        while !records.is_empty() {
            let space = records.iter().position(|byte| *byte == b' ').ok_or_else(malformed)?;
            let length: usize = decimal(&records[..space])?;
            let record = records.get(space + 1..length).and_then(|r| r.strip_suffix(b"\n")).ok_or_else(malformed)?;
            let equals = record.iter().position(|byte| *byte == b'=').ok_or_else(malformed)?;
            let key = &record[..equals];
            let value = &record[equals + 1..];
            records = &records[length..];
            if let Some(name) = key.strip_prefix(PAX_XATTR_PREFIX.as_bytes()) {
                self.xattrs.push((name.to_vec(), value.to_vec()));
            }
            match key {
                _ if value.is_empty() => {}
                b"path" => self.path = value.to_vec(),
                b"linkpath" => self.link = value.to_vec(),
                b"size" => self.size = decimal(value)?,
                b"uid" => self.uid = decimal(value)?,
                b"gid" => self.gid = decimal(value)?,
                b"mtime" => {
                    let mut parts = value.splitn(2, |byte| *byte == b'.');
                    let seconds = decimal(parts.next().unwrap_or_default())?;
                    let fraction = parts.next().unwrap_or_default().iter().chain(b"000000000");
                    let nanoseconds: u32 = decimal(&fraction.take(9).copied().collect::<Vec<_>>())?;
                    self.modified = (seconds, nanoseconds);
                }
                _ => key.strip_prefix(b"GNU.sparse.").map_or(Ok(()), |key| sparse.add_record(key, value))?,
            }
        }
        Ok(sparse)
    }
}

fn decimal<T: std::str::FromStr>(text: &[u8]) -> io::Result<T> {
    str::from_utf8(text).ok().and_then(|text| text.parse().ok()).ok_or_else(|| invalid("a malformed PAX number"))
}

/// A header field: octal digits, which may be none, or two's complement after a leading one bit.
fn number(field: &[u8]) -> io::Result<i64> {
    let value = match field {
        [first, rest @ ..] if first & 0x80 != 0 => {
            let top = i128::from((first << 1) as i8 >> 1);
            i64::try_from(rest.iter().fold(top, |sum, byte| sum << 8 | i128::from(*byte))).ok()
        }
        _ => match str::from_utf8(field).map(|text| text.trim_matches([' ', '\0'])) {
            Ok("") => Some(0),
            Ok(digits) => i64::from_str_radix(digits, 8).ok(),
            Err(_) => None,
        },
    };
    value.ok_or_else(|| invalid("a malformed number in a tar header"))
}

fn until_nul(mut text: Vec<u8>) -> Vec<u8> {
    text.truncate(text.iter().position(|byte| *byte == 0).unwrap_or(text.len()));
    text
}
