//! Serving batches of images from the host.

use std::collections::hash_map::{Entry, HashMap};

use anabranch::{Array, CaptureOptions, Graph, GraphPool, Pending, Result};

use super::ResNet;
use super::network::batch_of;

/// Runs batches through a [`ResNet`], uploading each while the one before it is computed.
///
/// ```
/// use anabranch::Device;
/// use anabranch_models::{Architecture, Classifier, Precision, ResNet, ResNetWeights};
///
/// let weights = ResNetWeights::random(Architecture::ResNet18, 7);
/// let mut classifier = Classifier::new(ResNet::new(Device::global()?, &weights, Precision::F32)?);
/// let logits = classifier.submit(&vec![128; ResNet::IMAGE_BYTES])?.wait()?;
/// assert_eq!(logits.len(), 1000);
/// # Ok::<(), anabranch::Error>(())
/// ```
#[derive(Debug)]
pub struct Classifier {
    network: ResNet,
    pool: GraphPool,
    /// Two for each batch size, so that one's input can be filled while the other runs.
    graphs: HashMap<(usize, bool), Graph<Ends>>,
    odd: bool,
}

#[derive(Debug)]
struct Ends {
    pixels: Array<u8>,
    logits: Array<f32>,
}

impl Classifier {
    /// Graphs are captured as batch sizes are first seen, and share their temporaries.
    pub fn new(network: ResNet) -> Self {
        Self { pool: network.device().graph_pool(), network, graphs: HashMap::new(), odd: false }
    }

    /// Starts on a batch of 224×224 RGB images. The result has 1000 logits for each.
    pub fn submit(&mut self, pixels: &[u8]) -> Result<Pending<Vec<f32>>> {
        let (batch, device) = (batch_of(pixels.len())?, self.network.device());
        self.odd = !self.odd;
        let graph = match self.graphs.entry((batch, self.odd)) {
            Entry::Occupied(graph) => graph.into_mut(),
            Entry::Vacant(place) => place.insert(device.capture_with(
                CaptureOptions::new().pool(&self.pool),
                |stream| {
                    let (pixels, mut logits) =
                        (stream.alloc(pixels.len())?, stream.alloc(batch * ResNet::CLASSES)?);
                    self.network.forward(stream, &pixels, &mut logits)?;
                    Ok(Ends { pixels: pixels.named("pixels"), logits: logits.named("logits") })
                },
            )?),
        };
        let streams = device.streams();
        streams.upload().upload(pixels, &mut graph.output_mut().pixels)?;
        streams.compute().replay(graph)?;
        streams.download().to_vec(&graph.output().logits)
    }
}
