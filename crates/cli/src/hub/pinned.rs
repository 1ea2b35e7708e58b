//! The default models, with the size and hash of each of their files.

use std::borrow::Cow;

use super::cache::Content;

/// A model at a fixed commit, so that a new upload changes nothing.
pub struct Pinned {
    pub name: &'static str,
    pub(super) commit: &'static str,
    pub(super) files: &'static [(&'static str, Content)],
}

pub(super) const fn content(size: u64, hash: &'static str) -> Content {
    Content { size: Some(size), etag: Cow::Borrowed(hash) }
}

pub(super) const RESNET18: Pinned = Pinned {
    name: "timm/resnet18.a1_in1k",
    commit: "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    files: &[(
        "model.safetensors",
        content(46_807_446, "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"),
    )],
};

pub(super) const RESNET50: Pinned = Pinned {
    name: "timm/resnet50.a1_in1k",
    commit: "767268603ca0cb0bfe326fa87277f19c419566ef",
    files: &[(
        "model.safetensors",
        content(102_469_840, "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb"),
    )],
};

/// The default language model.
pub const SMOLLM: Pinned = Pinned {
    name: "HuggingFaceTB/SmolLM2-135M-Instruct",
    commit: "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    files: &[
        ("config.json", content(861, "36293b6099200eb8aeb55ae2c01bca2ba46d80d0")),
        ("generation_config.json", content(132, "da6c4d71a43aa7e6f785bdbb28ea5025438a73fa")),
        ("tokenizer_config.json", content(3_764, "8c7b22013909450429303ed10be4398bd63f5457")),
        ("tokenizer.json", content(2_104_556, "f922b1797f0c88e71addc8393787831f2477a4bd")),
        (
            "model.safetensors",
            content(
                269_060_552,
                "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c",
            ),
        ),
    ],
};
