//! Replies that go wrong, from a scripted server. The command's own tests have a whole mock hub.

use std::collections::VecDeque;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use tempfile::{TempDir, tempdir};

use super::*;

const GOOD: &str = "200 OK\r\nContent-Length: 3\r\n\r\nabc";
const BUSY: &str = "503 Busy\r\nContent-Length: 0\r\n\r\n";
const MISSING: &str = "404 Not Found\r\nContent-Length: 0\r\n\r\n";
const CUT: &str = "200 OK\r\nContent-Length: 3\r\n\r\nab";
/// The SHA-256 of `abc`.
const SHA256: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
const NET: Pinned =
    Pinned { name: "timm/net", commit: "c0ffee", files: &[("w", pinned::content(3, SHA256))] };
/// Ends a reply after which the server stays silent until the client hangs up.
const STALL: &str = "<stall>";

/// An empty cache, and a server that gives each of its replies once and then only hangs up.
struct Fixture {
    home: TempDir,
    endpoint: String,
    requests: Receiver<String>,
}

impl Fixture {
    fn new(replies: &[&'static str]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}/", listener.local_addr().unwrap());
        let (log, requests) = mpsc::channel();
        let mut replies = VecDeque::from(replies.to_vec());
        thread::spawn(move || {
            for stream in listener.incoming() {
                let mut stream = stream.unwrap();
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                log.send(head.join("\n")).unwrap();
                let Some(reply) = replies.pop_front() else { continue };
                let text = reply.replacen("\r\n", "\r\nConnection: close\r\n", 1);
                write!(stream, "HTTP/1.1 {}", text.trim_end_matches(STALL)).unwrap();
                if reply.ends_with(STALL) {
                    let _ = stream.read(&mut [0]);
                }
            }
        });
        Self { home: tempdir().unwrap(), endpoint, requests }
    }

    fn hub(&self, more: &[(&str, &str)]) -> Hub {
        let own =
            [("HF_ENDPOINT", &*self.endpoint), ("HF_HOME", self.home.path().to_str().unwrap())];
        Hub::new(Settings { pause: Duration::ZERO, ..settings(&[&own, more].concat()) }).unwrap()
    }

    fn fetch(&self) -> Result<Vec<u8>> {
        Ok(fs::read(self.hub(&[]).pinned(&NET)?.join("w"))?)
    }

    fn requests(&self) -> Vec<String> {
        self.requests.try_iter().collect()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.home.path().join("hub/models--timm--net").join(name)
    }

    /// Those that are not the file's own.
    fn stray_blobs(&self) -> Vec<String> {
        let entries = fs::read_dir(self.path("blobs")).unwrap();
        let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        names.filter(|name| name != SHA256).collect()
    }
}

fn settings(variables: &[(&str, &str)]) -> Settings {
    Settings::read(|name| Some(variables.iter().find(|it| it.0 == name)?.1.into())).unwrap()
}

#[test]
fn downloads_a_fixed_commit_once() {
    let hub = Fixture::new(&[GOOD]);
    assert_eq!([hub.fetch().unwrap(), hub.fetch().unwrap()], [b"abc"; 2]);
    assert_eq!(fs::read(hub.path("snapshots/c0ffee/w")).unwrap(), b"abc");
    let requests = hub.requests();
    assert!(requests.len() == 1 && requests[0].starts_with("GET /timm/net/resolve/c0ffee/w "));
}

#[test]
fn takes_main_from_a_mirror_that_has_nothing_else() {
    let hub = Fixture::new(&[MISSING, GOOD]);
    assert_eq!(hub.fetch().unwrap(), b"abc");
    assert!(hub.requests()[1].starts_with("GET /timm/net/resolve/main/w "));
}

#[test]
fn uses_the_same_file_from_another_commit() {
    let hub = Fixture::new(&[]);
    fs::create_dir_all(hub.path("snapshots/older")).unwrap();
    fs::write(hub.path("snapshots/older/w"), "abc").unwrap();
    assert_eq!(hub.fetch().unwrap(), b"abc");
}

#[test]
fn a_fixed_commit_gets_a_reference_and_leaves_a_newer_main_alone() {
    let hub = Fixture::new(&[GOOD]);
    let reference = |name: &str| fs::read_to_string(hub.path("refs").join(name)).unwrap();
    hub.fetch().unwrap();
    assert_eq!(reference("main"), "c0ffee");
    fs::write(hub.path("refs/main"), "newer").unwrap();
    hub.fetch().unwrap();
    assert_eq!([reference("main"), reference("anabranch")], ["newer", "c0ffee"]);
}

#[test]
fn a_mirror_may_give_no_size_and_a_plain_sha1() {
    let head =
        "200 OK\r\nX-Repo-Commit: a\r\nETag: \"a9993e364706816aba3e25717850c26c9cd0d89d\"\r\n\r\n";
    let chunked = "200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n0\r\n\r\n";
    let get = |body| Fixture::new(&[head, head, body]);
    for fixture in [get(GOOD), get(chunked)] {
        let path = fixture.hub(&[]).newest("timm/net").unwrap().get("w").unwrap().unwrap();
        assert!(fs::read(&path).unwrap() == b"abc" && cache::is_sound(&path));
    }
    let wrong = get("200 OK\r\n\r\nab");
    let error = wrong.hub(&[]).newest("timm/net").unwrap().get("w").unwrap_err();
    assert!(format!("{error:#}").contains("expected a9993e36"), "{error:#}");
}

#[test]
fn a_public_model_arrives_although_the_token_has_expired() {
    let refused = "401 No\r\nX-Error-Message: expired\r\nContent-Length: 0\r\n\r\n";
    let fetch = |hub: &Fixture| hub.hub(&[("HF_TOKEN", "old")]).pinned(&NET);
    let hub = Fixture::new(&[refused, GOOD]);
    fetch(&hub).unwrap();
    assert_eq!(
        Vec::from_iter(hub.requests().iter().map(|it| it.contains("Bearer old"))),
        [true, false]
    );
    let error = fetch(&Fixture::new(&[refused; 2])).unwrap_err();
    assert!(format!("{error:#}").contains("(expired); check"), "{error:#}");
}

#[test]
fn without_links_a_blob_that_others_may_use_is_copied() {
    let folder = tempdir().unwrap();
    let [blob, path] = ["blob", "w"].map(|name| folder.path().join(name));
    fs::write(&blob, "abc").unwrap();
    for is_new in [false, true] {
        cache::place(&blob, &path, is_new).unwrap();
        assert_eq!((fs::read(&path).unwrap(), blob.exists()), (b"abc".into(), !is_new));
    }
}

#[test]
fn follows_redirects() {
    let hub = Fixture::new(&["302 Found\r\nLocation: /cdn\r\nContent-Length: 0\r\n\r\n", GOOD]);
    assert_eq!(hub.fetch().unwrap(), b"abc");
    assert!(hub.requests()[1].starts_with("GET /cdn "));
}

#[test]
fn tries_a_busy_server_again_five_times() {
    let limited = "429 Too Many Requests\r\nRetry-After: 0\r\nContent-Length: 0\r\n\r\n";
    assert_eq!(Fixture::new(&[limited, BUSY, BUSY, BUSY, BUSY, GOOD]).fetch().unwrap(), b"abc");
    let hub = Fixture::new(&[BUSY; 7]);
    assert!(format!("{:#}", hub.fetch().unwrap_err()).contains("503"));
    assert_eq!(hub.requests().len(), 6);
}

#[test]
fn resumes_a_broken_transfer_whether_or_not_the_server_knows_ranges() {
    let rest = "206 Partial\r\nContent-Range: bytes 2-2/3\r\nContent-Length: 1\r\n\r\nc";
    for second in [rest, GOOD] {
        let hub = Fixture::new(&[CUT, second]);
        assert_eq!(hub.fetch().unwrap(), b"abc");
        assert!(hub.requests()[1].contains("range: bytes=2-"));
    }
}

#[test]
fn a_failure_is_explained_and_leaves_nothing_behind() {
    for (replies, cause) in [
        (&[MISSING; 2][..], "404"),
        (&["401 No\r\nX-Error-Message: gated\r\nContent-Length: 0\r\n\r\n"], "(gated); check"),
        (&[CUT; 6], "stopped after 2 of 3 bytes"),
        (&["200 OK\r\nContent-Length: 2\r\n\r\nab"], "sent 2 bytes, expected 3"),
        (&["200 OK\r\nContent-Length: 6\r\n\r\nabcdef"], "more than the expected 3 bytes"),
        (&["200 OK\r\nContent-Length: 3\r\n\r\nabd"], "the hash a52d159f"),
    ] {
        let hub = Fixture::new(&[replies, &[GOOD]].concat());
        let message = format!("{:#}", hub.fetch().unwrap_err());
        assert!(message.contains(cause), "no {cause:?} in {message:?}");
        assert_eq!(fs::read_dir(hub.path("blobs")).unwrap().count(), 0);
        assert_eq!(hub.fetch().unwrap(), b"abc");
    }
}

#[test]
fn gives_up_on_a_silent_server() {
    let hub = Fixture::new(&["200 OK\r\nContent-Length: 3\r\n\r\na<stall>"; 6]);
    let error = hub.hub(&[("HF_HUB_DOWNLOAD_TIMEOUT", "0.05")]).pinned(&NET).unwrap_err();
    assert!(format!("{error:#}").contains("timeout"), "{error:#}");
}

#[test]
fn replaces_a_damaged_file_and_the_remains_of_a_killed_download() {
    let hub = Fixture::new(&[GOOD; 3]);
    hub.fetch().unwrap();
    for damage in ["a\0c", "left over"] {
        fs::write(hub.path("snapshots/c0ffee/w"), damage).unwrap();
        fs::write(hub.path(&format!("blobs/{SHA256}.x.incomplete")), "a").unwrap();
        assert_eq!(hub.fetch().unwrap(), b"abc");
        assert_eq!(hub.stray_blobs(), [""; 0]);
    }
}

#[test]
fn concurrent_fetches_share_one_download() {
    let fixture = Fixture::new(&[GOOD]);
    thread::scope(|scope| {
        for hub in [(); 4].map(|()| fixture.hub(&[])) {
            scope.spawn(move || {
                assert_eq!(fs::read(hub.pinned(&NET).unwrap().join("w")).unwrap(), b"abc")
            });
        }
    });
    assert_eq!(fixture.requests().len(), 1);
}

#[test]
fn does_without_a_lock_that_cannot_be_had() {
    let hub = Fixture::new(&[GOOD]);
    fs::create_dir(hub.home.path().join("hub")).unwrap();
    fs::write(hub.home.path().join("hub/.locks"), "").unwrap();
    assert_eq!(hub.fetch().unwrap(), b"abc");
}

#[test]
fn names_a_cache_that_cannot_be_written() {
    let hub = Fixture::new(&[]);
    fs::write(hub.home.path().join("hub"), "").unwrap();
    let expected = format!("cannot write {}", hub.path("blobs").display());
    assert!(format!("{:#}", hub.fetch().unwrap_err()).contains(&expected));
}

#[test]
fn refuses_a_hash_or_commit_that_would_leave_the_cache() {
    for reply in [
        "200 OK\r\nX-Repo-Commit: ..\r\nETag: \"a\"\r\nContent-Length: 3\r\n\r\n",
        "200 OK\r\nX-Repo-Commit: a\r\nETag: \"../a\"\r\nContent-Length: 3\r\n\r\n",
    ] {
        let error = Fixture::new(&[reply]).hub(&[]).newest("timm/net").err().unwrap();
        assert!(format!("{error:#}").contains("lacks the commit or hash"), "{error:#}");
    }
}

#[test]
fn variables_choose_the_caches() {
    let own = ("ANABRANCH_CACHE_DIR", "/own");
    for (variables, expected) in [
        (&[("HF_HOME", " ")][..], &["/me/.cache/huggingface/hub"][..]),
        (&[("XDG_CACHE_HOME", "/xdg")], &["/xdg/huggingface/hub"]),
        (&[("HF_HOME", "~/hf")], &["/me/hf/hub"]),
        (&[("HF_HOME", "/hf"), ("HF_HUB_CACHE", "/models")], &["/models"]),
        (&[own], &["/own/hub", "/me/.cache/huggingface/hub"]),
        (&[own, ("HF_HOME", "/hf")], &["/hf/hub", "/own/hub"]),
    ] {
        let me = [("HOME", "/me"), ("USERPROFILE", "/me"), ("HF_TOKEN", "unused")];
        let expected: Vec<_> = expected.iter().map(PathBuf::from).collect();
        assert_eq!(settings(&[variables, &me].concat()).caches, expected);
    }
}

#[test]
fn variables_choose_the_proxy() {
    let proxy = |variables: &[_]| settings(variables).proxy.unwrap();
    let (all, https) = (("ALL_PROXY", "socks5://me:p%40ss@all"), ("https_proxy", "secure:81"));
    assert!(proxy(&[("http_proxy", "plain")]).is_none());
    assert_eq!(proxy(&[all, https]).unwrap().host(), "secure");
    let socks = proxy(&[all, ("no_proxy", "localhost, corp.test")]).unwrap();
    assert_eq!(
        (socks.port(), socks.password(), socks.resolve_target()),
        (1080, Some("p@ss"), false)
    );
    let is_direct = |url: &str| socks.is_no_proxy(&url.parse().unwrap());
    assert!(is_direct("https://hub.corp.test") && !is_direct("https://other.test"));

    for (entry, is_direct) in [("hub.test:8080", true), ("hub.test:81", false)] {
        let chosen = proxy(&[all, ("HF_ENDPOINT", "http://hub.test:8080"), ("no_proxy", entry)]);
        assert_eq!(
            chosen.unwrap().is_no_proxy(&"http://hub.test:8080/a".parse().unwrap()),
            is_direct
        );
    }

    let hub = Fixture::new(&[GOOD]);
    let error = hub.hub(&[("all_proxy", "gopher://proxy")]).pinned(&NET).unwrap_err();
    assert!(error.to_string().contains("all_proxy is not a proxy's URL"), "{error}");
    assert_eq!(hub.requests().len(), 0);
}
