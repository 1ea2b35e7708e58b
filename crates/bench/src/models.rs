//! Whole networks, with random weights.

use std::collections::VecDeque;

use anabranch::{Array, Config, Device, DeviceSelector, Graph, MemoryStats, Pending, Stream};
use anabranch_models::{Architecture, Classifier, Precision, ResNet, ResNetWeights};
use anyhow::{Result, ensure};

use crate::{Sampler, noise, sampler};

/// ResNet-50 in f16 on a GPU and in f32 on the CPU, with a batch of images.
struct Case {
    weights: ResNetWeights,
    network: ResNet,
    pixels: Vec<u8>,
}

impl Case {
    fn new(config: &Config, batch: usize) -> Result<Self> {
        let device = Device::open(config.clone())?;
        let weights = ResNetWeights::random(Architecture::ResNet50, 1);
        let network = ResNet::new(
            &device,
            &weights,
            if device.is_gpu() { Precision::F16 } else { Precision::F32 },
        )?;
        Ok(Self { weights, network, pixels: noise(batch * ResNet::IMAGE_BYTES, 7) })
    }

    fn graph(&self) -> Result<Graph<Array<f32>>> {
        let device = self.network.device();
        let pixels = device.streams().compute().array_from(&self.pixels)?;
        Ok(device.capture(|stream| {
            let mut logits = stream.alloc(pixels.len() / ResNet::IMAGE_BYTES * ResNet::CLASSES)?;
            self.network.forward(stream, &pixels, &mut logits).map(|()| logits)
        })?)
    }

    /// Compares the last image's logits with those of eager f32 on the CPU.
    fn check(&self, logits: &[f32]) -> Result<()> {
        let mut config = Config::default();
        config.device = DeviceSelector::Cpu;
        let cpu = Device::open(config)?.streams().compute();
        let image = cpu.array_from(&self.pixels[self.pixels.len() - ResNet::IMAGE_BYTES..])?;
        let mut reference = cpu.alloc(ResNet::CLASSES)?;
        ResNet::new(cpu.device(), &self.weights, Precision::F32)?.forward(
            &cpu,
            &image,
            &mut reference,
        )?;
        let error = cpu.compare(&reference, &logits[logits.len() - ResNet::CLASSES..])?.rms;
        let size = cpu.compare(&reference, &[0.0; ResNet::CLASSES])?.rms;
        ensure!(error < 1e-2 * size, "the logits are off by {error}, of {size}");
        Ok(())
    }
}

pub(crate) fn resnet50(config: &Config, batch: usize, eager: bool) -> Result<Sampler> {
    let case = Case::new(config, batch)?;
    let (mut graph, stream) = (case.graph()?, case.network.device().streams().compute());
    let repeats =
        if stream.device().is_gpu() { (100 / batch).max(20) } else { (10 / batch).max(1) };
    let finish = |stream: &Stream| Ok(stream.synchronize()?);
    if !eager {
        stream.replay(&graph)?;
        case.check(&stream.to_vec(graph.output())?.wait()?)?;
        let step = move |stream: &mut Stream| Ok(stream.replay(&graph)?);
        return Ok(sampler(stream, repeats, step, move |stream| finish(stream)));
    }
    let pixels = stream.array_from(&case.pixels)?;
    (0..repeats).try_for_each(|_| case.network.forward(&stream, &pixels, graph.output_mut()))?;
    case.check(&stream.to_vec(graph.output())?.wait()?)?;
    let step = move |(stream, graph): &mut (Stream, Graph<Array<f32>>)| {
        Ok(case.network.forward(stream, &pixels, graph.output_mut())?)
    };
    Ok(sampler((stream, graph), repeats, step, move |(stream, _)| finish(stream)))
}

pub(crate) fn resnet50_serve(config: &Config) -> Result<Sampler> {
    struct Server {
        classifier: Classifier,
        pending: VecDeque<Pending<Vec<f32>>>,
        labels: Vec<usize>,
    }

    fn collect(server: &mut Server, in_flight: usize) -> Result<()> {
        while server.pending.len() > in_flight {
            let logits = server.pending.pop_front().map_or(Ok(Vec::new()), Pending::wait)?;
            let top =
                |logits: &[f32]| (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b]));
            server.labels =
                std::hint::black_box(logits.chunks(ResNet::CLASSES).filter_map(top).collect());
        }
        Ok(())
    }

    let case = Case::new(config, 64)?;
    let device = case.network.device();
    let precision = if device.is_gpu() { Precision::F16 } else { Precision::F32 };
    let mut classifier = Classifier::new(ResNet::new(device, &case.weights, precision)?);
    case.check(&classifier.submit(&case.pixels)?.wait()?)?;
    let repeats = if device.is_gpu() { 40 } else { 1 };
    // Several batches, so that the host's copy is not from its cache.
    let batches: Vec<_> = (0..8).map(|seed| noise(case.pixels.len(), seed)).collect();
    let step = move |(server, turn): &mut (Server, usize)| {
        *turn = (*turn + 1) % batches.len();
        server.pending.push_back(server.classifier.submit(&batches[*turn])?);
        collect(server, 2)
    };
    let server = Server { classifier, pending: VecDeque::new(), labels: Vec::new() };
    Ok(sampler((server, 0), repeats, step, |(server, _)| collect(server, 0)))
}

/// The device pool's peaks for ResNet-50 at batch 64: weights, input, capture and replay, with the
/// memory of tuning given back first.
pub fn resnet50_memory(config: &Config) -> Result<MemoryStats> {
    let case = Case::new(config, 64)?;
    let device = case.network.device();
    drop(case.graph()?);
    device.synchronize()?;
    device.trim()?;
    device.reset_peaks();
    device.streams().compute().replay(&case.graph()?)?;
    device.synchronize()?;
    Ok(device.memory())
}
