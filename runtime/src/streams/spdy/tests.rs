use bytes::BytesMut;
use flate2::{Compress, Compression, FlushCompress};
use tokio_util::codec::{Decoder, Encoder};

use super::frame::{Reader, Writer};
use super::*;

/// Writes frames as a client does.
pub struct Client(Compress);

impl Client {
    pub fn new() -> Self {
        let mut zlib = Compress::new(Compression::best(), true);
        assert_eq!(zlib.set_dictionary(&headers::dictionary()).unwrap().to_be_bytes(), headers::STREAM_START[2..]);
        Self(zlib)
    }

    pub fn open(&mut self, id: u32, headers: &[(&str, &str)]) -> Vec<u8> {
        let mut block = (headers.len() as u32).to_be_bytes().to_vec();
        for text in headers.iter().flat_map(|(name, value)| [name, value]) {
            block.extend((text.len() as u32).to_be_bytes().into_iter().chain(text.bytes()));
        }
        let mut packed = Vec::with_capacity(64 << 10);
        self.0.compress_vec(&block, &mut packed, FlushCompress::Sync).unwrap();
        frame(0x8003_0001, false, &[&id.to_be_bytes()[..], &[0; 6], &packed].concat())
    }
}

pub fn frame(word: u32, last: bool, body: &[u8]) -> Vec<u8> {
    [&word.to_be_bytes()[..], &(u32::from(last) << 24 | body.len() as u32).to_be_bytes(), body].concat()
}

/// Feeds `wire` in pieces of random size, and joins the parts of each data frame.
fn decode(mut wire: &[u8], random: &mut fastrand::Rng) -> io::Result<Vec<Frame>> {
    let mut reader = Reader::new();
    let mut input = BytesMut::new();
    let mut frames = Vec::new();
    while !wire.is_empty() {
        input.extend_from_slice(wire.split_off(..random.usize(1..40).min(wire.len())).unwrap());
        while let Some(next) = reader.decode(&mut input)? {
            match (frames.last_mut(), next) {
                (Some(Frame::Data { data, last: last @ false, .. }), Frame::Data { data: more, last: ends, .. }) => {
                    *data = [&data[..], &more].concat().into();
                    *last = ends;
                }
                (_, next) => frames.push(next),
            }
        }
        assert!(input.len() <= headers::BLOCK_LIMIT + 8);
    }
    Ok(frames)
}

fn conversation() -> Vec<u8> {
    let mut client = Client::new();
    let opening = [client.open(1, &[("streamtype", "error")]), client.open(3, &[("streamtype", "stdin")])].concat();
    [
        opening,
        frame(3, true, &[7; 100]),
        frame(0x8003_0006, false, &[0, 0, 0, 1]),
        frame(0x8003_0003, false, &[0, 0, 0, 3, 0, 0, 0, 5]),
    ]
    .concat()
}

#[test]
fn frames_are_the_same_however_the_bytes_are_cut() {
    for seed in 0..200 {
        let frames = decode(&conversation(), &mut fastrand::Rng::with_seed(seed)).unwrap();
        assert!(
            matches!(&frames[1], Frame::Open { id: 3, headers, last: false } if headers.get("streamType") == Some("stdin"))
        );
        assert_eq!(
            frames[2..],
            [
                Frame::Data { id: 3, data: vec![7; 100].into(), last: true },
                Frame::Ping { id: 1 },
                Frame::Reset { id: 3 }
            ]
        );
    }
}

#[test]
fn damaged_frames_give_an_error_or_frames_and_nothing_worse() {
    let sound = conversation();
    let mut outcomes = [0, 0];
    for seed in 0..5000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut wire = sound.clone();
        for _ in 0..random.usize(1..4) {
            wire[random.usize(..sound.len())] = if random.bool() { random.u8(..) } else { random.u8(..9) };
        }
        outcomes[usize::from(decode(&wire, &mut random).is_ok())] += 1;
    }
    assert!(outcomes.iter().all(|count| *count > 200), "{outcomes:?}");
}

#[test]
fn headers_that_inflate_past_the_limit_are_refused() {
    let bomb = Client::new().open(1, &[("a", &"a".repeat(1 << 20))]);
    assert!(decode(&bomb, &mut fastrand::Rng::with_seed(0)).unwrap_err().to_string().contains("limit of 16 KiB"));
}

#[test]
fn replies_are_one_zlib_stream() {
    let mut writer = Writer::default();
    let mut inflater = headers::Inflater::new();
    for id in [1, 3, 5] {
        let mut wire = BytesMut::new();
        writer.encode(Outgoing::Accept(id), &mut wire).unwrap();
        assert_eq!(inflater.headers(&wire[12..]).unwrap(), Headers::default());
    }
}
