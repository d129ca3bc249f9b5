use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use super::files::Rotated;
use super::reader::Reader;
use super::rotate::rename_live_file;
use super::*;

const SAMPLE: &str = "2024-01-01T00:00:01.5Z stdout F one\n\
                      2024-01-01T02:00:02+02:00 stderr P tw\n\
                      2024-01-01T00:00:03Z stderr F o\n\
                      not a log line\n\
                      {\"log\":\"three\\n\",\"stream\":\"stdout\",\"time\":\"2024-01-01T00:00:04Z\"}\n\
                      2024-01-01T00:00:05Z stdout F \n";

fn log_with(content: &[u8]) -> (tempfile::TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("0.log");
    fs::write(&path, content).unwrap();
    (folder, path)
}

fn read_all(path: &Path, options: Options) -> Vec<u8> {
    let mut reader = Reader::open(path, options, false).unwrap();
    let output: Vec<_> = std::iter::from_fn(|| reader.next().unwrap()).flatten().collect();
    [output, reader.flush()].concat()
}

#[test]
fn options_select_lines() {
    let (_folder, path) = log_with(SAMPLE.as_bytes());
    let all = Options::default();
    for (options, want) in [
        (all.clone(), "one\ntwo\nthree\n\n"),
        (Options { tail_lines: Some(2), ..all.clone() }, "three\n\n"),
        (Options { tail_lines: Some(0), ..all.clone() }, ""),
        (Options { limit_bytes: Some(5), ..all.clone() }, "one\nt"),
        (Options { since: "2024-01-01T00:00:04Z".parse().ok(), ..all.clone() }, "three\n\n"),
        (Options { stream: Some(Stream::Stderr), timestamps: true, ..all }, "2024-01-01T00:00:02.000000000Z two\n"),
    ] {
        assert_eq!(String::from_utf8(read_all(&path, options.clone())).unwrap(), want, "{options:?}");
    }
    assert_eq!(tail(&path, 80, 9).unwrap(), "o\nthree\n\n");
}

#[test]
fn damage_costs_only_the_lines_that_it_touches() {
    let sound = b"2024-01-01T00:00:09Z stdout F last\n";
    for seed in 0..1000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut damaged = SAMPLE.as_bytes().to_vec();
        for _ in 0..random.usize(1..12) {
            damaged[random.usize(..SAMPLE.len())] = *random.choice(b"\0\xff\n {}\":-+.9PFZ").unwrap();
        }
        if seed % 250 == 0 {
            damaged.resize(3 << 20, 0);
        }
        let (_folder, path) = log_with(&[&damaged[..], b"\n", sound].concat());
        let options = Options {
            timestamps: random.bool(),
            tail_lines: random.bool().then(|| random.u64(1..9)),
            ..Options::default()
        };
        assert!(read_all(&path, options).ends_with(b"last\n"), "seed {seed}");
    }
}

#[test]
fn a_follower_misses_nothing_however_far_it_falls_behind() {
    for seed in 0..40 {
        let (_folder, path) = log_with(b"");
        let mut random = fastrand::Rng::with_seed(seed);
        let mut file = fs::File::options().append(true).open(&path).unwrap();
        let mut reader = Reader::open(&path, Options::default(), true).unwrap();
        let mut written = String::new();
        let mut followed = Vec::new();
        let mut renamed = false;
        for number in 0..80 {
            writeln!(file, "2024-01-01T00:00:00.{number:09}Z stdout F {number}").unwrap();
            written += &format!("{number}\n");
            match random.u8(..4) {
                // The clock stands still, and the writer goes on for a while between rename and reopen.
                0 if !renamed => {
                    renamed =
                        rename_live_file(&path, 100, jiff::civil::DateTime::constant(1970, 1, 1, 0, 0, 0, 0)).is_ok()
                }
                0 | 1 if renamed => (file, renamed) = (fs::File::create(&path).unwrap(), false),
                2 => followed.extend(reader.next_across_files().unwrap().unwrap_or_default()),
                _ => {}
            }
        }
        fs::File::options().create(true).append(true).open(&path).unwrap();
        followed.extend(std::iter::from_fn(|| reader.next_across_files().unwrap()).flatten());
        assert_eq!(String::from_utf8(followed).unwrap(), written, "seed {seed}");
    }
}

#[test]
fn rotation_keeps_the_count_and_compresses_all_but_the_newest() {
    let (folder, path) = log_with(b"");
    for round in 0..5 {
        fs::write(&path, round.to_string()).unwrap();
        rename_live_file(&path, 3, jiff::civil::date(2024, 1, 1).at(0, 0, 9 - round, 0)).unwrap();
    }
    let mut names: Vec<_> = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    names.sort();
    assert_eq!(names, ["0.log.20240101-000012.gz", "0.log.20240101-000013"]);
    let content = |file: Rotated| std::io::read_to_string(file.open(&path).unwrap().unwrap()).unwrap();
    assert_eq!(Rotated::list(&path).unwrap().into_iter().map(content).collect::<Vec<_>>(), ["3", "4"]);
}
