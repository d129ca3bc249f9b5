//! A container's termination message.

use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use coracle_base::task;
use coracle_proto::cri;

use super::translate;
use crate::logs;

const FILE_BYTES: usize = 4096;
/// Shared by a pod's containers.
const POD_BYTES: usize = 12 << 10;
const LOG_LINES: usize = 80;
const LOG_BYTES: usize = 2048;

/// What the runtime says of an exit, and what the container left in its file or, on request, in its log.
pub async fn read(status: &cri::ContainerStatus, containers_in_pod: usize) -> String {
    let note = |key| status.annotations.get(key).map(String::as_str);
    let mount = status.mounts.iter().find(|mount| Some(mount.container_path.as_str()) == note(translate::MESSAGE_PATH));
    let file = mount.map(|mount| PathBuf::from(&mount.host_path));
    let fall_back = note(translate::MESSAGE_POLICY) == Some("FallbackToLogsOnError") && status.exit_code != 0;
    let log = fall_back.then(|| PathBuf::from(&status.log_path));
    let own = task::spawn_blocking(move || {
        let filed = file.map(|file| end_of(&file)).transpose();
        match (filed, log) {
            (Ok(Some(text)), _) if !text.is_empty() => text,
            (Err(error), _) if error.kind() != io::ErrorKind::NotFound => {
                format!("Error on reading termination log: {error}")
            }
            (_, Some(log)) => logs::tail(&log, LOG_LINES, LOG_BYTES).unwrap_or_default(),
            (_, None) => String::new(),
        }
    });
    let own = own.await.unwrap_or_default();
    let mut message = if own.is_empty() || status.message.is_empty() {
        own + &status.message
    } else {
        format!("{}: {own}", status.message)
    };
    message.truncate(message.floor_char_boundary(POD_BYTES / containers_in_pod.max(1)));
    message
}

fn end_of(path: &Path) -> io::Result<String> {
    let mut file = std::fs::File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?;
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(FILE_BYTES as u64)))?;
    let mut bytes = Vec::new();
    file.take(FILE_BYTES as u64).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
