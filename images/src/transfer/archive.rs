//! The members of an image archive, read in place.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use futures::StreamExt;
use tar::EntryType;

use crate::digest::Digest;
use crate::error::{At, Error, Result, blocking};
use crate::layer::{self, entries::Entries};
use crate::limits;
use crate::manifest::{Descriptor, check_document_size};
use crate::source::{Body, Source};
use crate::space;
use crate::store::Store;

/// A compressed archive is expanded in steps of this size, each of which must fit.
const STEP_BYTES: u64 = 1 << 20;

pub struct Archive {
    members: HashMap<String, Member>,
    /// Blobs that are not where an OCI layout has them.
    placed: HashMap<Digest, Member>,
}

#[derive(Clone)]
pub struct Member {
    file: Arc<File>,
    offset: u64,
    pub size: u64,
}

impl Archive {
    /// A compressed archive or a pipe is first copied into a file that has no name.
    pub fn open(path: &Path, store: &Store) -> Result<Self> {
        let mut file = File::open(path).at(path)?;
        let mut start = [0; 6];
        if !file.metadata().at(path)?.is_file()
            || file.read_exact_at(&mut start, 0).is_ok() && layer::is_compressed(&start)
        {
            let plain = store.scratch_file()?;
            expand(file, &plain).at(path)?;
            file = plain;
        }
        Ok(Self { members: list(&Arc::new(file)).at(path)?, placed: HashMap::new() })
    }

    pub fn member(&self, name: &str) -> Result<Member> {
        self.members.get(&clean(name)).cloned().ok_or_else(|| Error::NotFound(format!("member {name:.200?}")))
    }

    pub fn document(&self, name: &str) -> Result<Vec<u8>> {
        self.member(name)?.into_document()
    }

    pub fn place(&mut self, digest: Digest, member: Member) {
        self.placed.insert(digest, member);
    }

    fn find(&self, digest: &Digest) -> Result<Member> {
        match self.placed.get(digest) {
            Some(member) => Ok(member.clone()),
            None => self.member(&format!("blobs/{}/{}", digest.algorithm(), digest.hex())),
        }
    }
}

#[async_trait::async_trait]
impl Source for Archive {
    async fn blob(&self, blob: &Descriptor, _offset: u64) -> Result<Body> {
        let member = self.find(&blob.digest)?;
        if member.size != blob.size {
            return Err(Error::Mismatch(format!(
                "the member has {} bytes, and {} were expected",
                member.size, blob.size
            )));
        }
        let data = blocking(move || member.into_document()).await?;
        Ok(Body { start: 0, chunks: futures::stream::iter([Ok(data.into())]).boxed() })
    }

    fn local(&self, blob: &Descriptor) -> Option<Box<dyn Read + Send>> {
        Some(Box::new(self.find(&blob.digest).ok()?))
    }
}

impl Member {
    fn into_document(mut self) -> Result<Vec<u8>> {
        check_document_size(self.size)?;
        let mut data = Vec::new();
        self.read_to_end(&mut data).map_err(|error| Error::Invalid(error.to_string()))?;
        Ok(data)
    }
}

impl Read for Member {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.size.min(buffer.len() as u64) as usize;
        let count = self.file.read_at(&mut buffer[..wanted], self.offset)?;
        self.offset += count as u64;
        self.size -= count as u64;
        Ok(count)
    }
}

fn expand(packed: File, mut plain: &File) -> io::Result<()> {
    let mut stream = layer::decompress(packed)?;
    while io::copy(&mut stream.by_ref().take(STEP_BYTES), &mut plain)? == STEP_BYTES {
        space::require(plain, STEP_BYTES)?;
    }
    plain.rewind()
}

fn list(file: &Arc<File>) -> io::Result<HashMap<String, Member>> {
    let length = file.metadata()?.len();
    let mut entries = Entries::new(&**file);
    let mut members = HashMap::new();
    let mut links = Vec::new();
    for _ in 0..=limits::ARCHIVE_MEMBERS {
        let Some(entry) = entries.next()? else {
            // `docker save` links a layer that two images share.
            for (name, target) in links {
                members.extend(members.get(&target).cloned().map(|member| (name, member)));
            }
            return Ok(members);
        };
        let name = clean(&String::from_utf8_lossy(&entry.path));
        let link = String::from_utf8_lossy(&entry.link);
        let offset = entries.input().stream_position()?;
        if entry.size > length.saturating_sub(offset) {
            return Err(io::Error::other(format!("the archive is cut off inside {name:.200?}")));
        }
        match entry.kind {
            // No member of an image has such a name, and keeping them would take memory without bound.
            _ if name.len().max(link.len()) > 255 => {}
            EntryType::Regular if entry.sparse.is_none() => {
                drop(members.insert(name, Member { file: file.clone(), offset, size: entry.size }))
            }
            EntryType::Symlink => links.push((name.clone(), clean(&format!("{name}/../{link}")))),
            EntryType::Link => links.push((name, clean(&link))),
            _ => {}
        }
        let next = offset + entries.leave_data();
        entries.input().seek(io::SeekFrom::Start(next))?;
    }
    Err(io::Error::other(format!("the archive has more than the limit of {} members", limits::ARCHIVE_MEMBERS)))
}

fn clean(name: &str) -> String {
    let mut kept = Vec::new();
    for part in name.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(kept.pop()),
            _ => kept.push(part),
        }
    }
    kept.join("/")
}
