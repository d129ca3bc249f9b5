//! Follows objects for ever: a list, then one watch after another from where the last one ended.

use std::collections::VecDeque;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use http::StatusCode;
use http_body_util::BodyExt;
use kube::api::{ListParams, ObjectList, ObjectMeta, WatchParams};
use kube::client::Body;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokio::time::Instant;
use tokio_util::codec::{FramedRead, LinesCodec, LinesCodecError};
use tokio_util::io::StreamReader;
use tracing::{debug, info, warn};

use super::{Backoff, Client, Purpose};

/// The server is asked to end each watch after this long, so that a silent one is known to be dead.
pub(super) const LONGEST_WATCH: Duration = Duration::from_secs(290);
/// A watch that ends sooner has failed, whatever it said.
const SHORTEST_WATCH: Duration = Duration::from_secs(5);
const PAGE_SIZE: u32 = 500;

#[derive(Debug, PartialEq)]
pub enum Event<K> {
    /// A list begins. What it does not hold by `InitDone` is gone.
    Init,
    InitApply(K),
    InitDone,
    /// An object is new or has changed.
    Apply(K),
    /// Its last version.
    Delete(K),
}

/// Follows the objects that match `field_selector`. After a gap it lists again.
pub fn watch<K>(api: kube::Api<K>, field_selector: &str) -> BoxStream<'static, Event<K>>
where
    K: kube::Resource + Clone + DeserializeOwned + Send + 'static,
{
    let query =
        Query { path: api.resource_url().into(), fields: field_selector.into(), labels: "", page_size: PAGE_SIZE };
    watch_query(api.into_client(), query).filter_map(async |told| told.ok()).boxed()
}

/// What a watch asks for.
pub struct Query {
    pub path: String,
    pub fields: String,
    pub labels: &'static str,
    pub page_size: u32,
}

/// An object that can be watched.
pub trait Versioned: Clone + DeserializeOwned + Send + 'static {
    fn version(&self) -> Option<&str>;
}

impl<K: kube::Resource + Clone + DeserializeOwned + Send + 'static> Versioned for K {
    fn version(&self) -> Option<&str> {
        self.meta().resource_version.as_deref()
    }
}

/// Like [`watch`], and also tells the server's words when it begins to refuse. The watch goes on trying.
pub fn watch_query<K: Versioned>(client: Client, query: Query) -> BoxStream<'static, Result<Event<K>, String>> {
    let watcher = Watcher {
        requests: kube::core::Request::new(query.path),
        client,
        selector: query.fields,
        labels: query.labels,
        page_size: query.page_size,
        state: State::Listing { next_page: None },
        version: String::new(),
        pending: VecDeque::new(),
        backoff: Backoff::default(),
        warned: false,
    };
    futures::stream::unfold(watcher, async |mut watcher| Some((watcher.next().await, watcher))).boxed()
}

/// One line of a watch. kube's own type would compile a second parser of each kind of object.
#[derive(Deserialize)]
struct Line<'a> {
    #[serde(rename = "type")]
    kind: LineKind,
    #[serde(borrow)]
    object: &'a RawValue,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum LineKind {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

#[derive(Deserialize)]
struct Bookmark {
    metadata: ObjectMeta,
}

enum State {
    Listing { next_page: Option<String> },
    Listed,
    Watching { lines: BoxStream<'static, Result<String, LinesCodecError>>, since: Instant },
}

enum Failure {
    /// The transport reports a server that is away, once for all its callers.
    Interrupted(String),
    Refused(String),
    /// The server no longer has, or never had, the version to go on from.
    Expired,
}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) if status.code == 410 => Self::Expired,
            kube::Error::Api(_) | kube::Error::SerdeError(_) => Self::Refused(super::describe(&error)),
            _ => Self::Interrupted(super::describe(&error)),
        }
    }
}

struct Watcher<K> {
    client: Client,
    requests: kube::core::Request,
    selector: String,
    labels: &'static str,
    page_size: u32,
    state: State,
    /// Where the next watch begins.
    version: String,
    pending: VecDeque<Event<K>>,
    backoff: Backoff,
    warned: bool,
}

impl<K: Versioned> Watcher<K> {
    async fn next(&mut self) -> Result<Event<K>, String> {
        loop {
            if let Some(event) = self.pending.pop_front() {
                return Ok(event);
            }
            self.pending.shrink_to_fit();
            let outcome = match &mut self.state {
                State::Listing { next_page } => {
                    let page = next_page.take();
                    Box::pin(self.list(page)).await
                }
                State::Listed => Box::pin(self.start_watch()).await,
                State::Watching { lines, since } => {
                    let lasted = *since;
                    let line = lines.next().await;
                    self.take_line(line, lasted.elapsed())
                }
            };
            if let Err(failure) = outcome {
                if let Some(refusal) = self.note(failure) {
                    return Err(refusal);
                }
                self.backoff.wait().await;
            }
        }
    }

    async fn list(&mut self, continue_token: Option<String>) -> Result<(), Failure> {
        let is_first = continue_token.is_none();
        let parameters = ListParams::default().fields(&self.selector).labels(self.labels).limit(self.page_size);
        let parameters = ListParams { continue_token, ..parameters };
        let mut request = self.requests.list(&parameters).map_err(kube::Error::BuildRequest)?;
        request.extensions_mut().insert(Purpose::List);
        let ObjectList { metadata, items, .. } = self.client.request::<ObjectList<K>>(request).await?;
        let version = metadata.resource_version.filter(|version| !version.is_empty());
        self.version = version.ok_or_else(|| Failure::Refused("the list has no resourceVersion".into()))?;
        self.pending.extend(is_first.then_some(Event::Init).into_iter().chain(items.into_iter().map(Event::InitApply)));
        self.state = match metadata.continue_.filter(|token| !token.is_empty()) {
            None => {
                self.pending.push_back(Event::InitDone);
                State::Listed
            }
            next_page => State::Listing { next_page },
        };
        Ok(())
    }

    async fn start_watch(&mut self) -> Result<(), Failure> {
        let parameters = WatchParams::default().fields(&self.selector).labels(self.labels);
        let parameters = parameters.timeout(LONGEST_WATCH.as_secs() as u32);
        let mut request = self.requests.watch(&parameters, &self.version).map_err(kube::Error::BuildRequest)?;
        request.extensions_mut().insert(Purpose::Watch);
        let answer = self.client.send(request.map(Body::from)).await?;
        match answer.status() {
            StatusCode::GONE | StatusCode::GATEWAY_TIMEOUT => return Err(Failure::Expired),
            status if !status.is_success() => return Err(Failure::Refused(format!("the server answers {status}"))),
            _ => {}
        }
        if std::mem::take(&mut self.warned) {
            info!("watching {} {} again", self.requests.url_path, self.selector);
        }
        let bytes = StreamReader::new(answer.into_body().map_err(std::io::Error::other).into_data_stream());
        let codec = LinesCodec::new_with_max_length(coracle_base::yaml::SIZE_LIMIT);
        self.state =
            State::Watching { lines: FramedRead::with_capacity(bytes, codec, 512).boxed(), since: Instant::now() };
        Ok(())
    }

    fn take_line(&mut self, line: Option<Result<String, LinesCodecError>>, age: Duration) -> Result<(), Failure> {
        if age >= SHORTEST_WATCH {
            self.backoff.reset();
        }
        let Some(Ok(line)) = line else {
            self.state = State::Listed;
            return match line {
                Some(Err(LinesCodecError::MaxLineLengthExceeded)) => Err(Failure::Expired),
                Some(Err(error)) => Err(Failure::Interrupted(error.to_string())),
                _ if age < SHORTEST_WATCH => Err(Failure::Interrupted("it ended at once".into())),
                _ => Ok(()),
            };
        };
        let Line { kind, object } = match serde_json::from_str(&line) {
            Ok(parsed) => parsed,
            // A line that was cut short is sent again by the next watch.
            Err(error) if error.is_eof() => {
                self.state = State::Listed;
                return Err(Failure::Interrupted(error.to_string()));
            }
            Err(_) => return Err(Failure::Expired),
        };
        let event = match kind {
            LineKind::Added | LineKind::Modified => Event::Apply,
            LineKind::Deleted => Event::Delete,
            LineKind::Bookmark => {
                let bookmark: Bookmark = serde_json::from_str(object.get()).or(Err(Failure::Expired))?;
                self.version = bookmark.metadata.resource_version.ok_or(Failure::Expired)?;
                return Ok(());
            }
            // Only a list shows what has been missed.
            LineKind::Error => return Err(Failure::Expired),
        };
        let object: K = serde_json::from_str(object.get()).or(Err(Failure::Expired))?;
        self.version = object.version().ok_or(Failure::Expired)?.into();
        self.pending.push_back(event(object));
        Ok(())
    }

    /// Returns a refusal that is news.
    fn note(&mut self, failure: Failure) -> Option<String> {
        let what = format!("{} {}", self.requests.url_path, self.selector);
        match failure {
            Failure::Refused(cause) if !std::mem::replace(&mut self.warned, true) => {
                warn!("cannot watch {what}: {cause}");
                return Some(cause);
            }
            Failure::Refused(cause) | Failure::Interrupted(cause) => debug!("watch of {what}: {cause}"),
            Failure::Expired => {
                debug!("{what} is listed again");
                self.state = State::Listing { next_page: None };
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use k8s_openapi::api::core::v1::ConfigMap;
    use serde_json::json;

    use super::*;

    /// What a watcher makes of these answers, and the version that each of its requests began at.
    async fn follow(answers: Vec<(u16, String)>, events: usize) -> (Vec<String>, Vec<String>) {
        let asked = Arc::new(Mutex::new(Vec::new()));
        let log = asked.clone();
        let mut answers = answers.into_iter();
        let server = tower::service_fn(move |request: http::Request<Body>| {
            let query = request.uri().query().unwrap().to_owned();
            log.lock().unwrap().push(query.split_once("resourceVersion=").map_or("list", |(_, at)| at).to_owned());
            let (code, body) = answers.next().unwrap();
            async move { http::Response::builder().status(code).body(Body::from(body.into_bytes())) }
        });
        let told = watch(kube::Api::<ConfigMap>::all(Client::new(server, "default")), "").map(|event| match event {
            Event::Init => "[".to_owned(),
            Event::InitDone => "]".to_owned(),
            Event::InitApply(map) | Event::Apply(map) | Event::Delete(map) => map.metadata.resource_version.unwrap(),
        });
        let told = told.take(events).collect().await;
        (told, asked.lock().unwrap().clone())
    }

    fn list(version: &str, next_page: &str) -> (u16, String) {
        let item = json!({"metadata": {"resourceVersion": version}});
        (200, json!({"metadata": {"resourceVersion": version, "continue": next_page}, "items": [item]}).to_string())
    }

    fn added(version: &str) -> String {
        format!("{}\n", json!({"type": "ADDED", "object": {"metadata": {"resourceVersion": version}}}))
    }

    #[tokio::test]
    async fn a_watch_that_ends_or_is_cut_goes_on_from_its_last_version() {
        let bookmark = added("3").replace("ADDED", "BOOKMARK");
        let cut = added("2") + &bookmark + &added("4")[..20];
        let (told, asked) = follow(vec![list("1", ""), (200, cut), (200, String::new()), (200, added("4"))], 5).await;
        assert_eq!((told.concat(), asked.join(" ")), ("[1]24".into(), "list 1 3 3".into()));
    }

    #[tokio::test]
    async fn a_version_that_is_gone_leads_to_a_new_list() {
        let in_stream = json!({"type": "ERROR", "object": {"code": 410, "status": "Failure"}}).to_string();
        for gone in [(410, "no JSON".to_owned()), (504, String::new()), (200, in_stream), (200, "<html>\n".into())] {
            let (told, asked) = follow(vec![list("1", ""), gone, list("7", "more"), list("7", "")], 7).await;
            assert_eq!((told.concat(), asked.join(" ")), ("[1][77]".into(), "list 1 list list".into()));
        }
    }
}
