//! The variables that Hugging Face's own client reads.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ureq::Proxy;
use ureq::http::Uri;

/// How long a server may stay silent. A slow download has no deadline while bytes arrive.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Settings {
    /// With no slash at the end.
    pub endpoint: String,
    pub token: Option<String>,
    pub offline: bool,
    /// A malformed one is an error only once a request needs it.
    pub proxy: Result<Option<Proxy>>,
    pub caches: Vec<PathBuf>,
    pub stall_timeout: Duration,
    pub look_up_timeout: Duration,
    pub progress: bool,
    /// The first pause before a request is tried again.
    pub pause: Duration,
}

/// Looks variables up. A blank one counts as unset.
struct Variables<F>(F);

impl Settings {
    pub fn read(variable: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let env = Variables(variable);
        let endpoint = env.text(&["HF_ENDPOINT"]).unwrap_or("https://huggingface.co".into());
        let home = env.path("HF_HOME");
        let usual_home = env.path("XDG_CACHE_HOME").or_else(|| Some(env.home()?.join(".cache")));
        let usual_home = usual_home.map(|cache| cache.join("huggingface"));
        let hub_in = |folder: &Option<PathBuf>| Some(folder.as_ref()?.join("hub"));
        let named = env.path("HF_HUB_CACHE").or_else(|| env.path("HUGGINGFACE_HUB_CACHE"));
        let named = named.or_else(|| hub_in(&home));
        let usual = hub_in(&usual_home).filter(|_| named.is_none());
        let caches = [named, hub_in(&env.path("ANABRANCH_CACHE_DIR")), usual];

        let saved_token = || {
            let path =
                env.path("HF_TOKEN_PATH").or_else(|| Some(home.or(usual_home)?.join("token")));
            let text = fs::read_to_string(path?).ok()?;
            Some(text.trim_start_matches('\u{feff}').trim().to_owned()).filter(|it| !it.is_empty())
        };
        let token = env.text(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(saved_token);
        Ok(Self {
            token: token.filter(|_| !env.is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            offline: env.is_on("HF_HUB_OFFLINE") || env.is_on("TRANSFORMERS_OFFLINE"),
            proxy: env.proxy(&endpoint),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            caches: caches.into_iter().flatten().collect(),
            stall_timeout: env.seconds("HF_HUB_DOWNLOAD_TIMEOUT")?.unwrap_or(STALL_TIMEOUT),
            look_up_timeout: env.seconds("HF_HUB_ETAG_TIMEOUT")?.unwrap_or(LOOK_UP_TIMEOUT),
            progress: !env.is_on("HF_HUB_DISABLE_PROGRESS_BARS"),
            pause: Duration::from_secs(1),
        })
    }
}

impl<F: Fn(&str) -> Option<OsString>> Variables<F> {
    /// The first of these that is set.
    fn text(&self, names: &[&str]) -> Option<String> {
        let values = names.iter().filter_map(|name| self.0(name));
        values.map(|value| value.to_string_lossy().trim().to_owned()).find(|it| !it.is_empty())
    }

    fn home(&self) -> Option<PathBuf> {
        let home = self.0(if cfg!(windows) { "USERPROFILE" } else { "HOME" });
        home.filter(|home| !home.is_empty()).map(PathBuf::from)
    }

    fn path(&self, name: &str) -> Option<PathBuf> {
        let path = PathBuf::from(self.text(&[name]).and(self.0(name))?);
        let in_home = path.strip_prefix("~").ok().and_then(|rest| Some(self.home()?.join(rest)));
        Some(in_home.unwrap_or(path))
    }

    fn is_on(&self, name: &str) -> bool {
        let value = self.text(&[name]).unwrap_or_default().to_lowercase();
        ["1", "on", "yes", "true"].contains(&value.as_str())
    }

    fn seconds(&self, name: &str) -> Result<Option<Duration>> {
        let Some(text) = self.text(&[name]) else { return Ok(None) };
        let seconds: f64 = text.parse().unwrap_or(0.0);
        ensure!(seconds > 0.0, "{name} is {text:?}, but must be a positive number of seconds");
        Ok(Some(Duration::from_secs_f64(seconds.min(1e6))))
    }

    /// Chooses as Python and curl do. `ureq` would prefer `all_proxy` to the scheme's own variable,
    /// and connect directly if the value were malformed.
    fn proxy(&self, endpoint: &str) -> Result<Option<Proxy>> {
        let (scheme, usual_port) =
            if endpoint.starts_with("http:") { ("http", 80) } else { ("https", 443) };
        let port = endpoint.parse::<Uri>().ok().and_then(|url| url.port_u16());
        let port = format!(":{}", port.unwrap_or(usual_port));
        let own = format!("{scheme}_proxy");
        let names = [&own, &own.to_uppercase(), "all_proxy", "ALL_PROXY"];
        let set = names.into_iter().find_map(|name| Some((name, self.text(&[name])?)));
        let Some((name, url)) = set else { return Ok(None) };
        // The value may hold a password, so the message leaves it out.
        let given = Proxy::new(&url).with_context(|| format!("{name} is not a proxy's URL"))?;
        let mut proxy = Proxy::builder(given.protocol()).host(given.host()).port(given.port());
        if url.starts_with("socks5") {
            proxy = proxy.resolve_target(false);
        }
        if let Some(user) = given.username() {
            proxy = proxy.username(user);
        }
        if let Some(password) = given.password() {
            proxy = proxy.password(password);
        }
        for host in self.text(&["no_proxy", "NO_PROXY"]).unwrap_or_default().split(',') {
            // An entry with another port than the Hub's matches no host.
            let host = host.trim().trim_start_matches('.');
            let host = host.strip_suffix(&port).unwrap_or(host);
            if !host.is_empty() {
                proxy = proxy.no_proxy(host).no_proxy(&format!(".{host}"));
            }
        }
        Ok(Some(proxy.build()?))
    }
}
