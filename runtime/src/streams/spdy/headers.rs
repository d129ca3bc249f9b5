//! Header blocks. Those of one direction form a single zlib stream, with a dictionary that the protocol fixes.

use std::io;

use flate2::{Decompress, FlushDecompress};

/// One block, before or after decompression.
pub const BLOCK_LIMIT: usize = 16 << 10;

/// The dictionary is these words, each after its length, and then the text.
const WORDS: &str = "options|head|post|put|delete|trace|accept|accept-charset|accept-encoding|accept-language|accept-ranges|age|a\
    llow|authorization|cache-control|connection|content-base|content-encoding|content-language|content-length|co\
    ntent-location|content-md5|content-range|content-type|date|etag|expect|expires|from|host|if-match|if-modifie\
    d-since|if-none-match|if-range|if-unmodified-since|last-modified|location|max-forwards|pragma|proxy-authenti\
    cate|proxy-authorization|range|referer|retry-after|server|te|trailer|transfer-encoding|upgrade|user-agent|va\
    ry|via|warning|www-authenticate|method|get|status|200 OK|version|HTTP/1.1|url|public|set-cookie|keep-alive|o\
    rigin";
const TEXT: &str = "100101201202205206300302303304305306307402405406407408409410411412413414415416417502504505203 Non-Authoritat\
    ive Information204 No Content301 Moved Permanently400 Bad Request401 Unauthorized403 Forbidden404 Not Found5\
    00 Internal Server Error501 Not Implemented503 Service UnavailableJan Feb Mar Apr May Jun Jul Aug Sept Oct N\
    ov Dec 00:00:00 Mon, Tue, Wed, Thu, Fri, Sat, Sun, GMTchunked,text/html,image/png,image/jpg,image/gif,applic\
    ation/xml,application/xhtml+xml,text/plain,text/javascript,publicprivatemax-age=gzip,deflate,sdchcharset=utf\
    -8charset=iso-8859-1,utf-,*,enq=0.";

/// Starts a zlib stream that uses the dictionary, whose Adler-32 sum is the last four bytes.
pub const STREAM_START: [u8; 6] = [0x78, 0xbb, 0xe3, 0xc6, 0xa7, 0xc2];
/// A block with no headers, stored and flushed. Replies need no other, so nothing is ever compressed.
pub const EMPTY_BLOCK: [u8; 14] = [0, 4, 0, 0xfb, 0xff, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff];

pub fn dictionary() -> Vec<u8> {
    let words = WORDS.split('|').flat_map(|word| (word.len() as u32).to_be_bytes().into_iter().chain(word.bytes()));
    words.chain(TEXT.bytes()).collect()
}

#[derive(Debug, Default, PartialEq)]
pub struct Headers(Vec<(String, String)>);

impl Headers {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str())
    }
}

pub struct Inflater(Decompress);

impl Inflater {
    pub fn new() -> Self {
        Self(Decompress::new(true))
    }

    pub fn headers(&mut self, packed: &[u8]) -> io::Result<Headers> {
        let mut block = Vec::with_capacity(BLOCK_LIMIT + 1);
        let start = self.0.total_in();
        if let Err(error) = self.0.decompress_vec(packed, &mut block, FlushDecompress::Sync) {
            error.needs_dictionary().ok_or_else(|| invalid("a header block is not zlib data"))?;
            self.0.set_dictionary(&dictionary()).map_err(|_| invalid("a header block has an unknown dictionary"))?;
            let rest = packed.get((self.0.total_in() - start) as usize..).unwrap_or_default();
            self.0.decompress_vec(rest, &mut block, FlushDecompress::Sync)?;
        }
        if block.len() > BLOCK_LIMIT {
            return Err(invalid("a header block is larger than the limit of 16 KiB"));
        }
        parse(&block).ok_or_else(|| invalid("a header block is malformed"))
    }
}

fn parse(mut block: &[u8]) -> Option<Headers> {
    fn number(block: &mut &[u8]) -> Option<usize> {
        Some(u32::from_be_bytes(block.split_off(..4)?.try_into().ok()?) as usize)
    }
    fn text(block: &mut &[u8]) -> Option<String> {
        let length = number(block)?;
        Some(String::from_utf8_lossy(block.split_off(..length)?).into_owned())
    }
    let mut headers = Headers::default();
    for _ in 0..number(&mut block)? {
        headers.0.push((text(&mut block)?, text(&mut block)?));
    }
    Some(headers)
}

pub fn invalid(why: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}
