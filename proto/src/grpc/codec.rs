//! Between typed messages and the bytes that tonic frames.

use bytes::{Buf, BufMut, Bytes};
use futures::{StreamExt, TryStreamExt};
use prost::Message;
use tonic::Status;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};

use super::Stream;

pub fn decode<T: Message + Default>(bytes: Bytes) -> Result<T, Status> {
    T::decode(bytes).map_err(|error| Status::internal(error.to_string()))
}

/// On the wire, a single answer is a stream of one.
pub fn encode_one<T: Message>(message: T) -> Stream<Bytes> {
    futures::stream::iter([Ok(Bytes::from(message.encode_to_vec()))]).boxed()
}

pub fn encode_stream<T: Message + 'static>(messages: Stream<T>) -> Stream<Bytes> {
    messages.map_ok(|message| Bytes::from(message.encode_to_vec())).boxed()
}

pub(super) struct Raw;

impl Codec for Raw {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Raw;
    type Decoder = Raw;

    fn encoder(&mut self) -> Raw {
        Raw
    }

    fn decoder(&mut self) -> Raw {
        Raw
    }
}

impl Encoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, item: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put(item);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
