//! When one stream pauses and resumes, in both directions.
//!
//! remotedialer keeps a single flag for a stream, which the pauses and resumes of both ends set and clear, and which
//! stops its writer. Each rule here keeps that flag from stopping a stream that is busy both ways for good.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::watch;

#[derive(Default)]
pub struct Flow {
    /// By the server.
    is_paused: watch::Sender<bool>,
    /// The node has asked the server to pause.
    owes_resume: AtomicBool,
    /// The server's next pause may have crossed a resume of the node's.
    has_resumed: AtomicBool,
}

#[derive(PartialEq)]
pub enum Turn {
    Now,
    /// A resume that crosses the server's pause clears its flag, and it would never end that pause. A pause sets the
    /// flag again, and the server looks at it when it has read the data that follows.
    AfterAPause,
}

impl Flow {
    pub fn open(&self) {
        self.is_paused.send_replace(false);
    }

    pub fn server_paused(&self) {
        self.is_paused.send_replace(true);
    }

    /// Returns whether to answer with a resume: the server's own clears its flag, but does not wake its writer.
    pub fn server_resumed(&self) -> bool {
        let answers = !self.owes_resume.load(SeqCst);
        self.has_resumed.fetch_or(answers, SeqCst);
        self.open();
        answers
    }

    pub fn asked_to_pause(&self) {
        self.owes_resume.store(true, SeqCst);
    }

    /// All that the server has sent is read. Returns whether to send a resume, which also ends the server's own pause.
    pub fn caught_up(&self) -> bool {
        let resumes = self.owes_resume.swap(false, SeqCst);
        if resumes {
            self.has_resumed.store(true, SeqCst);
            self.open();
        }
        resumes
    }

    /// Waits until one chunk may be sent.
    pub async fn turn_to_send(&self) -> Turn {
        let mut is_paused = self.is_paused.subscribe();
        while *is_paused.borrow_and_update() {
            if self.has_resumed.swap(false, SeqCst) {
                return Turn::AfterAPause;
            }
            let _ = is_paused.changed().await;
        }
        Turn::Now
    }
}
