//! Fetches models from the Hugging Face Hub, into the cache that its own clients use.

mod cache;
mod client;
mod pinned;
mod settings;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use anabranch_models::Architecture;
use anyhow::{Context, Result, bail, ensure};
use cache::Repository;
use client::{Client, Found, Refusal};
use pinned::Pinned;
pub use pinned::SMOLLM;
use settings::Settings;

/// The file of timm's weights for `model`. `cache_dir` is the command's own cache folder.
pub fn resnet(model: Architecture, cache_dir: Option<&Path>) -> Result<PathBuf> {
    let pinned = match model {
        Architecture::ResNet18 => &pinned::RESNET18,
        Architecture::ResNet50 => &pinned::RESNET50,
        _ => bail!("{model} has no pretrained weights; pass a file with `--weights FILE`"),
    };
    let (name, content) = &pinned.files[0];
    // Where earlier releases put it.
    let own = cache_dir.map(|folder| folder.join(format!("weights/{model}.a1_in1k.safetensors")));
    if let Some(own) = own.filter(|own| own.is_file()) {
        if content.is_at(&own) {
            return Ok(own);
        }
        note!("{} is damaged or cannot be read, and is passed over", own.display());
    }
    let folder = Hub::from_env()?.pinned(pinned);
    let hint = || format!("cannot fetch {} (`--weights FILE` uses a local file)", pinned.name);
    Ok(folder.with_context(hint)?.join(name))
}

/// The Hub and the caches, as the environment describes them.
pub struct Hub {
    client: Client,
    /// All of them are searched, and downloads go to the first.
    caches: Vec<PathBuf>,
}

/// One commit of a model, whose files are fetched as they are asked for.
pub struct Snapshot<'a> {
    /// `None` if only the cache can be used.
    client: Option<&'a Client>,
    name: &'a str,
    repository: Repository,
    commit: String,
}

impl Hub {
    pub fn from_env() -> Result<Self> {
        Self::new(Settings::read(|name| std::env::var_os(name))?)
    }

    fn new(settings: Settings) -> Result<Self> {
        ensure!(!settings.caches.is_empty(), "there is no cache folder; set HF_HOME");
        Ok(Self { caches: settings.caches.clone(), client: Client::new(settings) })
    }

    fn repositories(&self, name: &str) -> impl Iterator<Item = Repository> {
        self.caches.iter().map(move |cache| Repository::new(cache, name))
    }

    /// A folder with all the files of a known model. If a cache has them, the Hub is not asked.
    pub fn pinned(&self, model: &Pinned) -> Result<PathBuf> {
        for repository in self.repositories(model.name) {
            for commit in repository.commits() {
                let folder = repository.snapshot(&commit);
                if model.files.iter().all(|(name, content)| content.is_at(&folder.join(name))) {
                    repository.keep(&commit);
                    return Ok(folder);
                }
            }
        }
        let repository = Repository::new(&self.caches[0], model.name);
        for (name, content) in model.files {
            repository.install(model.commit, name, content, |to| {
                match self.client.download(model.name, model.commit, name, content.size, to) {
                    // A mirror may serve `main` alone. The hash still decides.
                    Err(error) if error.downcast_ref().is_some_and(Refusal::is_about_the_file) => {
                        self.client.download(model.name, "main", name, content.size, to)
                    }
                    result => result,
                }
            })?;
        }
        repository.keep(model.commit);
        Ok(repository.snapshot(model.commit))
    }

    /// The newest commit of a model, or the one in the cache if the Hub cannot say which that is.
    pub fn newest<'a>(&'a self, name: &'a str) -> Result<Snapshot<'a>> {
        let cached = self.repositories(name).find_map(|it| it.reference("main"));
        let found = self.client.look_up(name, "main", "config.json", cached.is_none());
        let (commit, client) = match found {
            Ok(found) => (found.commit, Some(&self.client)),
            Err(error) => {
                let Some(commit) = cached else {
                    return Err(error);
                };
                if !self.client.is_offline() {
                    note!("note: using the cached {name}: {error:#}");
                }
                (commit, None)
            }
        };
        // Weights that any cache holds are used where they are.
        let has_weights = |it: &Repository| it.has_weights(&commit);
        let repository = self.repositories(name).find(has_weights);
        let repository = repository.unwrap_or_else(|| Repository::new(&self.caches[0], name));
        Ok(Snapshot { client, name, repository, commit })
    }
}

impl Snapshot<'_> {
    /// The path of a file, or `None` if the model has no such file.
    pub fn get(&self, file: &str) -> Result<Option<PathBuf>> {
        let Self { client, name, repository, commit } = self;
        ensure!(cache::is_plain_name(file), "{file:?} is not the name of a file");
        let path = repository.snapshot(commit).join(file);
        if cache::is_sound(&path) {
            return Ok(Some(path));
        }
        let Some(client) = client else {
            ensure!(!path.exists(), "{} is damaged, and cannot be fetched again", path.display());
            return Ok(None);
        };
        if repository.is_known_absent(commit, file) {
            return Ok(None);
        }
        // A mirror may serve `main` alone.
        for revision in [commit, "main"] {
            match client.look_up(name, revision, file, true) {
                Ok(Found { commit: found, content }) => {
                    ensure!(found == *commit, "{name} changed during the download; try again");
                    let download =
                        |to: &mut _| client.download(name, revision, file, content.size, to);
                    repository.install(commit, file, &content, download)?;
                    return Ok(Some(path));
                }
                Err(error) => match error.downcast_ref::<Refusal>() {
                    Some(refusal) if refusal.is_certain_absence() => {
                        repository.mark_absent(commit, file);
                        break;
                    }
                    Some(refusal) if refusal.status == 404 => {}
                    Some(refusal) if refusal.is_about_the_file() && revision != "main" => {}
                    _ => return Err(error),
                },
            }
        }
        Ok(None)
    }

    /// The folder of the files, which from now on is the one to use when the Hub cannot be asked.
    pub fn finish(self) -> PathBuf {
        self.repository.set_reference("main", &self.commit);
        self.repository.snapshot(&self.commit)
    }
}

/// Whether the Hub would accept this as a model's name, such as `owner/model`.
pub fn is_model_name(name: &str) -> bool {
    let is_part = |part: &str| cache::is_plain_name(part) && !part.starts_with(['.', '-']);
    name.split('/').count() <= 2 && name.split('/').all(is_part) && !name.contains("--")
}
