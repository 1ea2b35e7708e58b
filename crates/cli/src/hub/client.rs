//! Requests to the Hub, tried again as its own client tries them.

use std::fmt;
use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read, Seek, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::cache::{Content, is_plain_name};
use super::settings::Settings;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const RETRIES: u32 = 5;
/// The longest pause that a server can ask for, which is the window of the Hub's rate limit.
const MAX_PAUSE: Duration = Duration::from_secs(300);
const MAX_REDIRECTS: usize = 10;
/// The most that is taken of a file whose size the server does not tell.
const MAX_UNKNOWN_BYTES: u64 = 64 << 30;
/// Smaller files arrive too soon to be worth a word.
const ANNOUNCED_BYTES: u64 = 1 << 20;

pub struct Client {
    agent: Agent,
    settings: Settings,
}

/// What the Hub says of a file.
pub struct Found {
    pub commit: String,
    pub content: Content,
}

impl Client {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds quickly")]
    pub fn new(settings: Settings) -> Self {
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(settings.proxy.as_ref().ok().cloned().flatten())
            .user_agent(concat!("anabranch/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(settings.stall_timeout))
            .timeout_per_write(Some(settings.stall_timeout));
        Self { agent: config.build().new_agent(), settings }
    }

    pub fn is_offline(&self) -> bool {
        self.settings.offline
    }

    /// Asks for a file's commit, size and hash. Unless `is_patient`, it asks only once.
    pub fn look_up(
        &self,
        model: &str,
        revision: &str,
        file: &str,
        is_patient: bool,
    ) -> Result<Found> {
        let url = self.url(model, revision, file)?;
        let mut retries = Retries::new(self, if is_patient { RETRIES } else { 0 });
        loop {
            match self.head(url.clone()) {
                Ok(found) => return Ok(found),
                Err(error) => retries.pause(error).with_context(|| url.clone())?,
            }
        }
    }

    fn head(&self, mut url: String) -> Result<Found> {
        for _ in 0..MAX_REDIRECTS {
            let timeout = Some(self.settings.look_up_timeout);
            let config = || self.agent.head(&url).config().max_redirects(0);
            let response = self.send(|| config().timeout_recv_response(timeout).build(), &url)?;
            let get = |name| header(&response, name);
            // A large file's redirect to storage describes the file. Any other is followed.
            if let Some(to) = get("location").filter(|_| response.status().is_redirection())
                && get("x-linked-etag").and(get("x-linked-size")).is_none()
            {
                let origin: Vec<_> = url.split('/').take(3).collect();
                url = if to.starts_with('/') { origin.join("/") + to } else { to.to_owned() };
                continue;
            }
            let name = |text: &str| Some(text.to_owned()).filter(|text| is_plain_name(text));
            let etag = get("x-linked-etag").or(get("etag"));
            let etag = etag.and_then(|etag| name(etag.trim_start_matches("W/").trim_matches('"')));
            let size =
                get("x-linked-size").or(get("content-length")).and_then(|it| it.parse().ok());
            let (Some(commit), Some(etag)) = (get("x-repo-commit").and_then(name), etag) else {
                bail!("the reply lacks the commit or hash that the Hugging Face Hub gives");
            };
            return Ok(Found { commit, content: Content { size, etag: etag.into() } });
        }
        bail!("there are more than {MAX_REDIRECTS} redirects")
    }

    /// Writes a file to `to`, of `size` bytes if that is known. A broken transfer goes on where it stopped.
    pub fn download(
        &self,
        model: &str,
        revision: &str,
        file: &str,
        size: Option<u64>,
        to: &mut File,
    ) -> Result<()> {
        let url = self.url(model, revision, file)?;
        let mut transfer = Transfer { to, size, received: 0, progress: None };
        let (mut retries, mut furthest) = (Retries::new(self, RETRIES), 0);
        loop {
            let start = transfer.received;
            let request = || match start {
                0 => self.agent.get(&url),
                _ => self.agent.get(&url).header("range", format!("bytes={start}-")),
            };
            let result = self.send(request, &url).and_then(|response| {
                let whole = response.body().content_length().filter(|_| response.status() != 206);
                transfer.size = transfer.size.or(whole);
                let size = transfer.size.unwrap_or_default();
                transfer.progress.get_or_insert_with(|| self.progress(model, file, size));
                transfer.receive(response)
            });
            let Err(error) = result else { return Ok(()) };
            if transfer.received > furthest {
                (retries, furthest) = (Retries::new(self, RETRIES), transfer.received);
            }
            retries.has_connected |= furthest > 0;
            retries.pause(error).with_context(|| url.clone())?;
        }
    }

    fn url(&self, model: &str, revision: &str, file: &str) -> Result<String> {
        ensure!(!self.is_offline(), "its {file} is not in the cache, and HF_HUB_OFFLINE is set");
        self.settings.proxy.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        Ok(format!("{}/{model}/resolve/{revision}/{file}", self.settings.endpoint))
    }

    fn send(
        &self,
        request: impl Fn() -> RequestBuilder<WithoutBody>,
        url: &str,
    ) -> Result<Response<Body>> {
        let Settings { endpoint, token, .. } = &self.settings;
        let is_hub = url.strip_prefix(endpoint).is_some_and(|path| path.starts_with('/'));
        let request = || request().header("accept-encoding", "identity");
        let response = match token.as_ref().filter(|_| is_hub) {
            None => request().call()?,
            Some(token) => {
                match request().header("authorization", format!("Bearer {token}")).call()? {
                    // A token that has expired is refused even for a public model, which needs none.
                    refused if refused.status() == 401 => match request().call() {
                        Ok(response) if response.status() != 401 => response,
                        _ => refused,
                    },
                    response => response,
                }
            }
        };
        ensure!(response.status().as_u16() < 400, Refusal::new(&response));
        Ok(response)
    }

    fn progress(&self, model: &str, file: &str, size: u64) -> ProgressBar {
        let title = format!("Downloading {model}: {file}");
        if size < ANNOUNCED_BYTES {
            return ProgressBar::hidden();
        }
        if !self.settings.progress || !io::stderr().is_terminal() {
            note!("{title} ({})", HumanBytes(size));
            return ProgressBar::hidden();
        }
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
        let bar = ProgressBar::new(size).with_style(style.expect("the template is well-formed"));
        bar.with_message(title).with_finish(ProgressFinish::AndClear)
    }
}

struct Transfer<'a> {
    to: &'a mut File,
    size: Option<u64>,
    received: u64,
    progress: Option<ProgressBar>,
}

impl Transfer<'_> {
    fn receive(&mut self, response: Response<Body>) -> Result<()> {
        let Self { to, size, received, progress } = self;
        // A server may ignore the range, and send the whole file.
        if response.status() != 206 {
            to.rewind()?;
            *received = 0;
        }
        // One byte too many is enough to refuse an endless body.
        let left = size.unwrap_or(MAX_UNKNOWN_BYTES).saturating_sub(*received).saturating_add(1);
        let (mut body, mut buffer) =
            (response.into_body().into_reader().take(left), vec![0; 1 << 16]);
        loop {
            let count = body.read(&mut buffer).map_err(ureq::Error::from).with_context(|| {
                let whole = size.map(|size| format!(" of {size}")).unwrap_or_default();
                format!("the transfer stopped after {received}{whole} bytes")
            })?;
            if count == 0 {
                break;
            }
            to.write_all(&buffer[..count]).context("cannot write to the cache")?;
            *received += count as u64;
            progress.iter().for_each(|bar| bar.set_position(*received));
        }
        let size = &mut size.unwrap_or(MAX_UNKNOWN_BYTES.min(*received));
        ensure!(received <= size, "the server sent more than the expected {size} bytes");
        ensure!(received == size, "the server sent {received} bytes, expected {size}");
        Ok(())
    }
}

/// Pauses that double, up to eight times the first.
struct Retries {
    left: u32,
    pause: Duration,
    longest: Duration,
    /// Until then, a failure to connect is a wrong address or no network, and waiting will not help.
    has_connected: bool,
}

impl Retries {
    fn new(client: &Client, left: u32) -> Self {
        let pause = client.settings.pause;
        Self { left, pause, longest: 8 * pause, has_connected: false }
    }

    /// Waits if the request is worth another try, and otherwise returns its error.
    fn pause(&mut self, error: Error) -> Result<()> {
        let refusal = error.downcast_ref::<Refusal>();
        let may_pass = match error.downcast_ref() {
            Some(ureq::Error::Io(error)) => {
                use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
                let broken = [BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof];
                self.has_connected || broken.contains(&error.kind())
            }
            Some(ureq::Error::Timeout(_) | ureq::Error::BodyStalled) => true,
            Some(_) => self.has_connected,
            None => refusal.is_some_and(|it| [408, 429, 500, 502, 503, 504].contains(&it.status)),
        };
        if !may_pass || self.left == 0 {
            return Err(error);
        }
        let pause = refusal.and_then(|it| it.wait).unwrap_or_default().clamp(self.pause, MAX_PAUSE);
        note!("note: {error:#}; trying again in {pause:?}");
        std::thread::sleep(pause);
        (self.left, self.pause) = (self.left - 1, self.longest.min(2 * self.pause));
        Ok(())
    }
}

/// A reply with an error status.
#[derive(Debug)]
pub struct Refusal {
    pub status: u16,
    code: Option<String>,
    message: Option<String>,
    wait: Option<Duration>,
}

impl Refusal {
    fn new(response: &Response<Body>) -> Self {
        let status = response.status().as_u16();
        // The Hub's limit looks like `"resolvers";r=0;t=55`, where `t` is the time until it resets.
        let limit = header(response, "ratelimit").filter(|_| status == 429);
        let reset = limit.and_then(|it| it.split(';').find_map(|it| it.trim().strip_prefix("t=")));
        let wait = reset.or(header(response, "retry-after")).and_then(|it| it.parse().ok());
        Self {
            status,
            code: header(response, "x-error-code").map(str::to_owned),
            message: header(response, "x-error-message").map(str::to_owned),
            wait: wait.map(Duration::from_secs),
        }
    }

    /// Whether another revision might be served.
    pub fn is_about_the_file(&self) -> bool {
        [400, 403, 404].contains(&self.status)
    }

    /// Whether the Hub knows the commit, and says that it has no such file.
    pub fn is_certain_absence(&self) -> bool {
        self.code.as_deref() == Some("EntryNotFound")
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the server answered {}", self.status)?;
        if let Some(message) = &self.message {
            write!(f, " ({message})")?;
        }
        if [401, 403].contains(&self.status) {
            write!(
                f,
                "; check the name and, for a gated or private model, that HF_TOKEN or `hf auth login` gives a token which has not expired"
            )?;
        }
        Ok(())
    }
}

impl std::error::Error for Refusal {}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}
