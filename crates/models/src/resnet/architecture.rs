//! The supported ResNets and the geometry of their layers.

use std::fmt;

/// The number of ImageNet classes, and so of logits per image.
pub(crate) const CLASSES: usize = 1000;

/// The first convolution, which is the same in every architecture.
pub(super) const STEM: ConvShape = ConvShape::new(3, 64, 7, 2);

/// A member of the ResNet family, as timm and torchvision define it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Architecture {
    /// Eight blocks of two 3×3 convolutions.
    ResNet18,
    /// Sixteen bottleneck blocks, which stride in their 3×3 convolution ("version 1.5").
    ResNet50,
}

impl Architecture {
    /// The name that timm uses: `resnet18` or `resnet50`.
    pub fn name(self) -> &'static str {
        match self {
            Self::ResNet18 => "resnet18",
            Self::ResNet50 => "resnet50",
        }
    }

    /// The number of channels that reach the classifier.
    pub(crate) fn features(self) -> usize {
        match self {
            Self::ResNet18 => 512,
            Self::ResNet50 => 2048,
        }
    }

    /// The residual blocks, in the order in which they run.
    pub(super) fn blocks(self) -> Vec<BlockShape> {
        let depths = match self {
            Self::ResNet18 => [2, 2, 2, 2],
            Self::ResNet50 => [3, 4, 6, 3],
        };
        let mut blocks = Vec::new();
        let mut input = STEM.out_channels;
        for (stage, depth) in depths.into_iter().enumerate() {
            let width = STEM.out_channels << stage;
            for index in 0..depth {
                let stride = if stage > 0 && index == 0 { 2 } else { 1 };
                let convs = self.branch(input, width, stride);
                let output = convs[convs.len() - 1].out_channels;
                let reshapes = stride != 1 || input != output;
                blocks.push(BlockShape {
                    name: format!("layer{}.{index}", stage + 1),
                    convs,
                    shortcut: reshapes.then(|| ConvShape::new(input, output, 1, stride)),
                });
                input = output;
            }
        }
        blocks
    }

    fn branch(self, input: usize, width: usize, stride: usize) -> Vec<ConvShape> {
        match self {
            Self::ResNet18 => {
                vec![ConvShape::new(input, width, 3, stride), ConvShape::new(width, width, 3, 1)]
            }
            Self::ResNet50 => vec![
                ConvShape::new(input, width, 1, 1),
                ConvShape::new(width, width, 3, stride),
                ConvShape::new(width, 4 * width, 1, 1),
            ],
        }
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

pub(super) struct BlockShape {
    /// The prefix of the block's tensors in a checkpoint, such as `layer2.0`.
    pub name: String,
    pub convs: Vec<ConvShape>,
    pub shortcut: Option<ConvShape>,
}

#[derive(Clone, Copy)]
pub(super) struct ConvShape {
    pub in_channels: usize,
    pub out_channels: usize,
    pub size: usize,
    pub stride: usize,
}

impl ConvShape {
    pub const fn new(in_channels: usize, out_channels: usize, size: usize, stride: usize) -> Self {
        Self { in_channels, out_channels, size, stride }
    }

    /// The number of inputs summed into one output.
    pub fn fan_in(self) -> usize {
        self.size * self.size * self.in_channels
    }
}
