//! `/logs`: the files under /var/log.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use coracle_base::task;
use futures::StreamExt;
use http::StatusCode;
use http::header::{HeaderValue, LOCATION};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tokio_util::io::ReaderStream;

use super::reply::{self, Outcome, Refusal};

const ROOT: &str = "/var/log";

enum Found {
    File(File),
    /// Names, with a slash after those of folders.
    Folder(Vec<String>),
}

/// `path` is empty or starts with a slash.
pub async fn serve(path: &str, pod_logs: &Path) -> Outcome {
    let full = Path::new(ROOT).join(path.trim_start_matches('/'));
    let roots = [ROOT.into(), pod_logs.to_owned()];
    let found = task::spawn_blocking(move || open(&full, &roots)).await.map_err(Refusal::internal)?;
    match found {
        Ok(Found::File(file)) => Ok(reply::streamed(
            reply::TEXT,
            ReaderStream::with_capacity(tokio::fs::File::from_std(file), 64 << 10).boxed(),
        )),
        Ok(Found::Folder(names)) if path.ends_with('/') => {
            let links: String =
                names.iter().map(|name| format!("<a href=\"{}\">{}</a>\n", encode(name), escape(name))).collect();
            Ok(reply::whole("text/html; charset=utf-8", format!("<!doctype html>\n<pre>\n{links}</pre>\n")))
        }
        Ok(Found::Folder(_)) => {
            let location = format!("{}/", encode(path.rsplit_once('/').map_or("logs", |(_, name)| name)));
            let mut moved = Refusal::new(StatusCode::MOVED_PERMANENTLY, "").into_response();
            moved.headers_mut().insert(LOCATION, HeaderValue::from_str(&location).map_err(Refusal::internal)?);
            Ok(moved)
        }
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            Err(Refusal::new(StatusCode::FORBIDDEN, error.to_string()))
        }
        Err(_) => Err(Refusal::no_such_page()),
    }
}

/// A pod that mounts /var/log can plant links there, so what was opened must itself lie beneath one of `roots`.
fn open(path: &Path, roots: &[PathBuf]) -> io::Result<Found> {
    let handle = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
    let opened = PathBuf::from(format!("/proc/self/fd/{}", handle.as_raw_fd()));
    let real = std::fs::read_link(&opened)?;
    let kind = handle.metadata()?.file_type();
    let inside = roots.iter().filter_map(|root| root.canonicalize().ok()).any(|root| real.starts_with(root));
    if !inside || !(kind.is_file() || kind.is_dir()) {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, "it is not a file or a folder among the logs"));
    }
    if kind.is_file() {
        return File::open(opened).map(Found::File);
    }
    let name = |entry: std::fs::DirEntry| {
        format!(
            "{}{}",
            entry.file_name().display(),
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) { "/" } else { "" }
        )
    };
    let mut names: Vec<_> = std::fs::read_dir(opened)?.flatten().map(name).collect();
    names.sort();
    Ok(Found::Folder(names))
}

fn encode(name: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b'/');
    utf8_percent_encode(name, ESCAPED).to_string()
}

fn escape(name: &str) -> String {
    name.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_are_followed_only_among_the_logs() {
        let top = tempfile::tempdir().unwrap();
        let logs = top.path().join("log");
        std::fs::create_dir(&logs).unwrap();
        for (link, file) in [("inside", logs.join("real")), ("outside", top.path().join("secret"))] {
            std::fs::write(&file, "x").unwrap();
            std::os::unix::fs::symlink(file, logs.join(link)).unwrap();
        }
        let roots = [logs.clone()];
        assert!(matches!(open(&logs.join("inside"), &roots), Ok(Found::File(_))));
        assert_eq!(open(&logs.join("outside"), &roots).err().unwrap().kind(), io::ErrorKind::PermissionDenied);
    }
}
