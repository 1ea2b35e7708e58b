//! Which builds of the libraries can run where.

use super::{Driver, Loaded, nvidia_file};

const OLDEST_CUDA: usize = 12;
const NEWEST_CUDA: usize = 13;
/// CUDA 13, and cuDNN from 9.11, support no GPU older than this.
const TURING: (u32, u32) = (7, 5);
/// Libraries have code for these GPUs and later ones only from CUDA 12.8, and cuDNN from 9.7.
const BLACKWELL: (u32, u32) = (10, 0);

/// What one build of a library asks of a machine.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Needs {
    /// The major version of CUDA that it is built for, or 0 if that is unknown.
    pub cuda: usize,
    /// The oldest GPU that it runs on.
    capability: (u32, u32),
    /// Set if it is too old for Blackwell: the first release that is not.
    blackwell_from: Option<&'static str>,
}

impl Needs {
    pub const NOTHING: Self = Self { cuda: 0, capability: (0, 0), blackwell_from: None };

    pub fn of_cuda(cuda: usize) -> Self {
        Self { cuda, capability: if cuda >= 13 { TURING } else { (0, 0) }, ..Self::NOTHING }
    }

    /// For a library whose version is that of its toolkit.
    pub fn of_toolkit(major: usize, minor: usize) -> Self {
        Self {
            blackwell_from: ((major, minor) < (12, 8)).then_some("12.8"),
            ..Self::of_cuda(major)
        }
    }

    /// A version of 0 is unknown.
    pub fn of_cudnn(version: usize, cuda: usize) -> Self {
        match version {
            1..90700 => Self { blackwell_from: Some("9.7"), ..Self::of_cuda(cuda) },
            91100.. => Self { capability: TURING, ..Self::of_cuda(cuda) },
            _ => Self::of_cuda(cuda),
        }
    }
}

/// The driver and the GPU that a library is wanted for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    oldest_cuda: usize,
    newest_cuda: usize,
    pub capability: (u32, u32),
}

impl Target {
    pub const ANY: Self =
        Self { oldest_cuda: OLDEST_CUDA, newest_cuda: NEWEST_CUDA, capability: (u32::MAX, 0) };

    pub fn driver(driver: &Loaded<Driver>) -> Self {
        Self { newest_cuda: driver.version[0].min(NEWEST_CUDA), ..Self::ANY }
    }

    pub fn gpu(driver: &Loaded<Driver>, capability: (u32, u32)) -> Self {
        Self { capability, ..Self::driver(driver) }
    }

    /// For a library that must match another, which is built for this version of CUDA.
    pub(super) fn only(self, cuda: usize) -> Self {
        Self { oldest_cuda: cuda, newest_cuda: cuda, ..self }
    }

    pub(super) fn is_before_turing(self) -> bool {
        self.capability < TURING
    }

    /// False if no particular GPU is meant.
    pub(super) fn is_blackwell_or_later(self) -> bool {
        (BLACKWELL..Self::ANY.capability).contains(&self.capability)
    }

    /// The newest major version of CUDA that will do.
    pub(super) fn cuda(self) -> usize {
        if self.is_before_turing() { OLDEST_CUDA } else { self.newest_cuda }
    }

    /// The names of the versions of a library that will do, the newest first.
    pub(super) fn files(self, stem: &str) -> Vec<String> {
        let versions = (self.oldest_cuda..=self.cuda()).rev();
        versions.map(|major| nvidia_file(stem, &major.to_string())).collect()
    }

    /// An error says why a build will not do.
    pub(super) fn admits(self, needs: Needs) -> Result<(), String> {
        let Needs { cuda, capability, blackwell_from } = needs;
        let Self { oldest_cuda: oldest, newest_cuda: newest, capability: (major, minor) } = self;
        if cuda > newest {
            Err(format!(
                "it is built for CUDA {cuda}, but the newest that can be used here is {newest}"
            ))
        } else if cuda != 0 && cuda < oldest {
            Err(format!("it is built for CUDA {cuda}, but {oldest} is needed"))
        } else if capability > self.capability {
            let (least, tenths) = capability;
            Err(format!(
                "it needs compute capability {least}.{tenths}, but the GPU has {major}.{minor}"
            ))
        } else if let Some(first) = blackwell_from.filter(|_| self.is_blackwell_or_later()) {
            Err(format!("compute capability {major}.{minor} needs version {first} or later"))
        } else {
            Ok(())
        }
    }
}
