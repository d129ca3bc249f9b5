use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;

use tar::{EntryType, Header};
use tempfile::TempDir;

use super::*;
use crate::limits;
use crate::manifest::OCI_LAYER;

/// A tar stream whose names are written as given, and whose entries belong to whoever runs the test.
#[derive(Default)]
pub struct Tar(pub Vec<u8>);

impl Tar {
    pub fn entry(mut self, kind: EntryType, path: &str, link: &str, mode: u32, data: &[u8]) -> Self {
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.as_old_mut().linkname[..link.len()].copy_from_slice(link.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(rustix::process::geteuid().as_raw().into());
        header.set_gid(rustix::process::getegid().as_raw().into());
        header.set_mtime(1_000_000_000);
        header.set_size(data.len() as u64);
        header.set_cksum();
        self.0.extend(header.as_bytes().iter().chain(data));
        self.0.resize(self.0.len().next_multiple_of(512), 0);
        self
    }

    pub fn file(self, path: &str, data: &[u8]) -> Self {
        self.entry(EntryType::Regular, path, "", 0o644, data)
    }

    pub fn folder(self, path: &str, mode: u32) -> Self {
        self.entry(EntryType::Directory, path, "", mode, b"")
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Symlink, path, target, 0o777, b"")
    }

    pub fn hard_link(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Link, path, target, 0o644, b"")
    }

    fn pax(self, key: &str, value: &str) -> Self {
        self.entry(EntryType::XHeader, "pax", "", 0, pax_record(key, value).as_bytes())
    }
}

fn pax_record(key: &str, value: &str) -> String {
    let rest = format!(" {key}={value}\n");
    let mut records = (1..).map(|digits| format!("{}{rest}", rest.len() + digits));
    records.find(|record| record.starts_with(&format!("{} ", record.len()))).unwrap()
}

pub fn gzip(data: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    flate2::read::GzEncoder::new(data, flate2::Compression::fast()).read_to_end(&mut packed).unwrap();
    packed
}

/// A layer's folder, and beside it a folder that no entry may touch.
struct Site(TempDir);

impl Site {
    fn new() -> Self {
        let site = Self(tempfile::tempdir().unwrap());
        fs::create_dir(site.layer()).unwrap();
        fs::create_dir(site.outside()).unwrap();
        fs::write(site.outside().join("kept"), "kept").unwrap();
        site
    }

    fn layer(&self) -> PathBuf {
        self.0.path().join("layer")
    }

    fn outside(&self) -> PathBuf {
        self.0.path().join("outside")
    }

    fn unpack(&self, tar: &[u8]) -> Result<Summary> {
        unpack(tar, &Descriptor::of(OCI_LAYER, tar), &Digest::of(tar), &self.layer())
    }

    /// Any change to a file, or a new link to it, moves its change time.
    fn surroundings(&self) -> Vec<(i64, i64, u64)> {
        let paths = [self.0.path().to_owned(), self.outside(), self.outside().join("kept")];
        paths
            .iter()
            .map(|path| fs::symlink_metadata(path).unwrap())
            .map(|file| (file.ctime(), file.ctime_nsec(), file.nlink()))
            .collect()
    }
}

#[test]
fn names_that_point_outside_land_inside() {
    let site = Site::new();
    let before = site.surroundings();
    let outside = site.outside().display().to_string();
    let tar = Tar::default().file("../outside/kept", b"1").symlink("up", "../../outside").file("up/second", b"2");
    site.unpack(&tar.symlink("absolute", &outside).file("absolute/kept", b"3").0).unwrap();
    assert_eq!(site.surroundings(), before);
    assert_eq!(fs::read(site.layer().join("outside/kept")).unwrap(), b"1");
    assert_eq!(fs::read(site.layer().join("outside/second")).unwrap(), b"2");
    assert_eq!(fs::read(site.layer().join(&outside[1..]).join("kept")).unwrap(), b"3");
}

#[test]
fn random_entries_never_touch_what_is_outside() {
    let mut unpacked = 0;
    for seed in 0..400 {
        let site = Site::new();
        let mut random = fastrand::Rng::with_seed(seed);
        let before = site.surroundings();
        let outside = site.outside().display().to_string();
        let parts = ["a", "a", "b", "..", "..", ".", "", "outside", "kept", ".wh.kept", ".wh..", ".wh..."];
        let mut tar = Tar::default();
        for _ in 0..8 {
            let [path, target] = [(); 2].map(|()| {
                let relative =
                    (0..random.usize(1..4)).map(|_| parts[random.usize(..parts.len())]).collect::<Vec<_>>().join("/");
                if random.u8(..5) == 0 { format!("{outside}/{relative}") } else { relative }
            });
            tar = match random.u8(..10) {
                0..3 => tar.file(&path, b"x"),
                3..5 => tar.folder(&path, 0o777),
                5 => tar.hard_link(&path, &target),
                _ => tar.symlink(&path, &target),
            };
        }
        unpacked += usize::from(site.unpack(&tar.0).is_ok());
        assert_eq!(site.surroundings(), before, "seed {seed}");
    }
    assert!(unpacked > 20, "only {unpacked} layers were unpacked to their end");
}

#[test]
fn damaged_headers_give_an_error_or_entries_and_nothing_worse() {
    let sound = Tar::default().pax("path", "long/name").file("f", b"data").pax("mtime", "1.5").symlink("s", "f");
    let sound = sound.entry(EntryType::GNULongName, "n", "", 0, b"other\0").entry(EntryType::Char, "c", "", 0, b"").0;
    let mut outcomes = [0, 0];
    for seed in 0..5000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut tar = sound.clone();
        let start = random.usize(..tar.len() / 512) * 512;
        let block = &mut tar[start..start + 512];
        for _ in 0..random.usize(1..6) {
            let place = if random.bool() { random.usize(100..157) } else { random.usize(..20) };
            block[place] = *random.choice(b"\0\x80\xff0179 -=\nxLK").unwrap();
        }
        if block[257..].starts_with(b"ustar") {
            let mut header = Header::from_byte_slice(block).clone();
            header.set_cksum();
            block.copy_from_slice(header.as_bytes());
        }
        let mut entries = entries::Entries::new(&tar[..]);
        let read: io::Result<Vec<_>> = std::iter::from_fn(|| entries.next().transpose()).collect();
        assert!(read.as_ref().map_or(0, Vec::len) <= tar.len() / 512, "seed {seed}");
        outcomes[usize::from(read.is_ok())] += 1;
    }
    assert!(outcomes.iter().all(|count| *count > 200), "{outcomes:?}");
}

#[test]
fn input_past_a_limit_is_refused_by_name() {
    let huge_header = vec![0; limits::ENTRY_HEADER_BYTES as usize + 1];
    for (tar, why) in [
        (Tar::default().pax("size", &(limits::LAYER_BYTES + 1).to_string()).file("f", b""), "limit of 64 GiB"),
        (Tar::default().pax("path", &"a/".repeat(257)).file("f", b""), "256 levels"),
        (Tar::default().entry(EntryType::GNULongName, "n", "", 0, &huge_header), "extended tar header"),
        (Tar::default().symlink("loop", "loop").file("loop/f", b""), "symbolic links"),
        (Tar::default().hard_link("link", "absent"), "not in this layer"),
        (Tar::default().pax("uid", "4294967295").file("f", b""), "out of range"),
    ] {
        let error = Site::new().unpack(&tar.0).unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
    }
}

#[test]
fn both_digests_are_verified_in_every_packing() {
    let tar = Tar::default().file("f", b"data").0;
    let two_members = [gzip(&tar[..100]), gzip(&tar[100..])].concat();
    for packed in [gzip(&tar), two_members, zstd::encode_all(&tar[..], 1).unwrap()] {
        let blob = Descriptor::of(OCI_LAYER, &packed);
        let other = Descriptor::of(OCI_LAYER, b"other");
        let attempt = |blob, diff_id| unpack(&packed[..], blob, diff_id, &Site::new().layer());
        let diff_id = Digest::of(&tar);
        assert_eq!(attempt(&blob, &diff_id).unwrap().inodes, 1);
        assert!(matches!(attempt(&other, &diff_id), Err(Error::Mismatch(_))));
        assert!(matches!(attempt(&blob, &other.digest), Err(Error::Mismatch(_))));
    }
}

#[test]
fn a_layer_that_is_packed_again_has_the_same_files() {
    let first = Site::new();
    let second = Site::new();
    let mut again = Vec::new();
    let tar = Tar::default().folder("d", 0o1770).file("d/f", b"data").hard_link("d/g", "d/f").symlink("s", "/none");
    first.unpack(&tar.pax("path", &"n".repeat(200)).file("x", b"long").0).unwrap();
    pack::pack(&first.layer(), &mut again).unwrap();
    second.unpack(&again).unwrap();
    let about = |name: &str| fs::symlink_metadata(second.layer().join(name)).unwrap();
    assert_eq!((about("d").permissions().mode() & 0o7777, about("d").mtime()), (0o1770, 1_000_000_000));
    assert_eq!(about("d/f").ino(), about("d/g").ino());
    assert_eq!(fs::read_link(second.layer().join("s")).unwrap(), Path::new("/none"));
    assert_eq!(fs::read(second.layer().join("n".repeat(200))).unwrap(), b"long");
}

#[test]
fn the_deepest_and_longest_paths_are_replaced_and_packed_again() {
    let deep = format!("{}/f", vec!["d".repeat(15); limits::PATH_DEPTH - 1].join("/"));
    let tar = Tar::default().pax("path", &deep).file("x", b"deep").pax("path", &deep.replace('d', "e")).file("x", b"");
    let first = Site::new();
    first.unpack(&tar.file(&"e".repeat(15), b"in place of the folders").0).unwrap();
    let mut again = Vec::new();
    pack::pack(&first.layer(), &mut again).unwrap();
    let second = Site::new();
    assert_eq!(second.unpack(&again).unwrap().inodes, limits::PATH_DEPTH as u64 + 1);
    assert_eq!(fs::read(second.layer().join("e".repeat(15))).unwrap(), b"in place of the folders");
}

#[test]
fn sparse_files_of_every_format_keep_their_data_and_their_holes() {
    use std::os::unix::fs::FileExt;
    let source = tempfile::tempdir().unwrap();
    let file = fs::File::create(source.path().join("table")).unwrap();
    (0..60u64).for_each(|run| file.write_all_at(run.to_string().as_bytes(), run << 16).unwrap());
    file.set_len(8 << 20).unwrap();
    fs::write(source.path().join("next"), "next").unwrap();
    for format in ["gnu", "pax --sparse-version=0.0", "pax --sparse-version=0.1", "pax --sparse-version=1.0"] {
        let arguments = format!("--sparse --format={format} -c table next");
        let tar = std::process::Command::new("tar").args(arguments.split(' ')).current_dir(&source).output().unwrap();
        assert!((1..1 << 20).contains(&tar.stdout.len()), "{format}: tar made no sparse entry");
        let site = Site::new();
        site.unpack(&tar.stdout).unwrap();
        for name in ["table", "next"] {
            assert!(
                fs::read(site.layer().join(name)).unwrap() == fs::read(source.path().join(name)).unwrap(),
                "{format}"
            );
        }
        assert!(site.layer().join("table").metadata().unwrap().blocks() * 512 < 1 << 20, "{format}");
    }
}

#[test]
fn a_sparse_map_that_does_not_fit_its_file_is_refused() {
    let sparse = |size: &str, map: &str| {
        let records =
            [("size", size), ("map", map)].map(|(key, value)| pax_record(&format!("GNU.sparse.{key}"), value));
        Tar::default().entry(EntryType::XHeader, "pax", "", 0, records.concat().as_bytes()).file("f", b"data").0
    };
    assert!(Site::new().unpack(&sparse("9", "0,2,7,2")).is_ok());
    for (size, map) in [("9", "6,4"), ("9", "4,2,0,2"), ("9", "0,3"), ("9", "0,4,8"), ("9", "18446744073709551615,4")] {
        assert!(Site::new().unpack(&sparse(size, map)).unwrap_err().to_string().contains("malformed map"), "{map}");
    }
    assert!(Site::new().unpack(&sparse("99999999999", "0,4")).unwrap_err().to_string().contains("limit of 64 GiB"));
}
