"""The PyTorch and ONNX Runtime peers. Reads a request from each line, and answers in JSON."""

import copy
import gc
import io
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.fusion import fuse_conv_bn_eval

Step = Callable[[], object]
Sampler = Callable[[], float]

DEVICE = sys.argv[1]
GPU = DEVICE == "cuda"
THREADS = len(os.sched_getaffinity(0))
NHWC = torch.channels_last


def require(condition: object, what: str) -> None:
    if not condition:
        sys.exit(f"the peer's {what} is wrong")


def timed(step: Step, repeats: int) -> Sampler:
    def sample() -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        if GPU:
            torch.cuda.synchronize()
        elapsed = time.perf_counter() - start
        if not GPU:
            # Idle threads spin for a while, and would take the cores from whoever is next.
            time.sleep(0.25)
        return elapsed * 1e6 / repeats

    return sample


def warm_up(step: Step) -> None:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.synchronize()


def captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()

    def replay(_owner: object = step) -> Tensor:
        graph.replay()
        return result

    return replay


def elementwise(row: str) -> Sampler:
    count = 1 << 28
    floats = torch.rand(count, device=DEVICE)
    x = floats.view(torch.int32)
    x[-7] = -5
    step, least = {
        "fill": (lambda: x.fill_(0x12345678), 0x12345678),
        "add": (lambda: x.add_(3), -2),
        "min": (x.min, -5),
        "uniform": (floats.uniform_, 0),
        "sequence": (lambda: torch.arange(count, out=x), 0),
    }[row]
    require(abs(step().min().item() - least) < 1e-6, row)
    return timed(step, 20)


def folded_resnet50() -> nn.Module:
    """Random weights, with each batch norm folded into its convolution."""
    model = torchvision.models.resnet50().eval().requires_grad_(False)
    for module in list(model.modules()):
        children = list(module.named_children())
        for (name, conv), (norm_name, norm) in zip(children, children[1:], strict=False):
            if isinstance(norm, nn.BatchNorm2d):
                # Keeps the activations within the range of f16.
                norm.weight.fill_(0.25 if norm_name == "bn3" else 1.0)
                norm.bias.uniform_(-0.1, 0.1)
                setattr(module, name, fuse_conv_bn_eval(conv, norm))
                setattr(module, norm_name, nn.Identity())
    return model


def fused_forward(model: nn.Module, x: Tensor) -> Tensor:
    def conv_relu(c: nn.Conv2d, x: Tensor) -> Tensor:
        return torch.cudnn_convolution_relu(x, c.weight, c.bias, c.stride, c.padding, c.dilation, 1)

    x = model.maxpool(conv_relu(model.conv1, x))
    for block in [*model.layer1, *model.layer2, *model.layer3, *model.layer4]:
        y, c = conv_relu(block.conv2, conv_relu(block.conv1, x)), block.conv3
        x = x if block.downsample is None else block.downsample(x)
        x = torch.cudnn_convolution_add_relu(
            y, c.weight, x, 1.0, c.bias, c.stride, c.padding, c.dilation, 1
        )
    return model.fc(x.mean((2, 3)))


def close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual.float().cpu() - expected).norm() < 2e-2 * expected.norm())


@torch.no_grad()
def resnet50_graph(batch: int) -> Step:
    model, x = folded_resnet50(), torch.randn(batch, 3, 224, 224)
    expected = model(x[-1:])
    model = model.to(DEVICE, torch.float16, memory_format=NHWC)
    x = x.to(DEVICE, torch.float16, memory_format=NHWC)
    warm_up(lambda: fused_forward(model, x))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    replay = captured(lambda: fused_forward(model, x))
    require(close(replay()[-1:], expected), "ResNet-50")
    return replay


@torch.no_grad()
def resnet50_cpu() -> Sampler:
    model, x = folded_resnet50(), torch.randn(1, 3, 224, 224)
    expected = model(x)
    model, x = model.to(memory_format=NHWC), x.to(memory_format=NHWC)
    require(close(model(x), expected), "ResNet-50")
    return timed(torch.inference_mode()(lambda: model(x)), 10)


@torch.no_grad()
def resnet50_onnx() -> Sampler:
    import onnxruntime

    model, x, file = folded_resnet50(), torch.randn(1, 3, 224, 224), io.BytesIO()
    torch.onnx.export(model, (x,), file, input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    runtime = onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])
    inputs = {"x": x.numpy()}
    require(close(torch.from_numpy(runtime.run(None, inputs)[0]), model(x)), "ResNet-50")
    return timed(lambda: runtime.run(None, inputs), 10)


def train_step(layout: torch.memory_format) -> Sampler:
    model = nn.Sequential(
        *[nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)],
        *[nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)],
        *[nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(), nn.Linear(128, 10)],
    )
    x, labels = torch.rand(128, 1, 28, 28), torch.randint(10, (128,))
    first = functional.cross_entropy(model(x), labels).item()
    model = copy.deepcopy(model).to(DEVICE, memory_format=layout)
    x, labels = x.to(DEVICE, memory_format=layout), labels.to(DEVICE)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, fused=GPU)

    def plain() -> Tensor:
        return functional.cross_entropy(model(x), labels)

    forward = torch.compile(plain) if GPU else plain

    def eager() -> Tensor:
        optimiser.zero_grad(set_to_none=True)
        loss = forward()
        loss.backward()
        optimiser.step()
        return loss.detach()

    if GPU:
        warm_up(eager)
    step = captured(eager) if GPU else eager
    require([step().item() for _ in range(10)][-1] < first, "training step")
    return timed(step, 100 if GPU else 10)


def fastest(samplers: list[Sampler]) -> Sampler:
    return min(samplers, key=lambda sample: min(sample() for _ in range(5)))


def random_bf16(*sizes: int) -> Tensor:
    return (torch.randn(*sizes, device=DEVICE) * sizes[-1] ** -0.5).bfloat16()


def llama_1b() -> tuple[Tensor, list[list[Tensor]]]:
    """The embedding, and each layer's two norms and four matrices."""
    layer = [(2048,), (2048,), (3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192)]
    return random_bf16(128256, 2048), [[random_bf16(*one) for one in layer] for _ in range(16)]


@torch.no_grad()
def decode_1b() -> Sampler:
    context, (embedding, layers) = 256, llama_1b()
    caches = [[random_bf16(1, 8, context, 64) for _ in "kv"] for _ in layers]
    angles = torch.arange(context, device=DEVICE)[:, None] * torch.rand(32, device=DEVICE)
    cosines, sines = angles.cos().bfloat16(), angles.sin().bfloat16()
    token, at = torch.tensor([1], device=DEVICE), torch.tensor([context - 1], device=DEVICE)

    def layer(x: Tensor, turn: list[Tensor], weights: list[Tensor], cache: list[Tensor]) -> Tensor:
        (cos, sin, seen), (norm, mlp_norm, qkv, out, gate_up, down) = turn, weights
        heads = functional.linear(functional.rms_norm(x, [2048], norm), qkv).view(1, 48, 1, 64)
        a, b = heads[:, :40].chunk(2, -1)
        turned = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
        cache[0].index_copy_(2, at, turned[:, 32:])
        cache[1].index_copy_(2, at, heads[:, 40:])
        queries = turned[:, :32].reshape(1, 8, 4, 64)
        attended = functional.scaled_dot_product_attention(queries, cache[0], cache[1], seen)
        x = x + functional.linear(attended.reshape(1, 2048), out)
        gate, up = functional.linear(functional.rms_norm(x, [2048], mlp_norm), gate_up).chunk(2, -1)
        return x + functional.linear(functional.silu(gate) * up, down)

    def logits(run: Callable[..., Tensor]) -> Tensor:
        seen = (torch.arange(context, device=DEVICE) <= at).view(1, 1, 1, context)
        x, turn = embedding[token], [cosines[at], sines[at], seen]
        for weights, cache in zip(layers, caches, strict=True):
            x = run(x, turn, weights, cache)
        return functional.linear(functional.rms_norm(x, [2048]), embedding)

    compiled = torch.compile(layer, fullgraph=True, options={"coordinate_descent_tuning": True})
    require(close(logits(compiled), logits(layer).float().cpu()), "decoder")
    warm_up(lambda: logits(compiled))
    return timed(captured(lambda: token.copy_(logits(compiled).argmax(-1))), 64)


def decode_135m() -> Sampler:
    """transformers in f32, for 16 tokens around position 256."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
    counts = {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
    model = LlamaForCausalLM(LlamaConfig(**sizes, **counts, tie_word_embeddings=True)).eval()

    @torch.inference_mode()
    def sample() -> float:
        last = model(torch.arange(248)[None], logits_to_keep=1)

        def step() -> None:
            nonlocal last
            last = model(last.logits.argmax(-1), past_key_values=last.past_key_values)

        return timed(step, 16)()

    return sample


def load_weights() -> Sampler:
    from safetensors.torch import load_file, save_file

    (embedding, layers), file = llama_1b(), tempfile.NamedTemporaryFile()
    tensors = {str(i): one for i, one in enumerate([embedding, *sum(layers, [])])}
    save_file(tensors, file.name)
    require(load_file(file.name, device=DEVICE)["0"].equal(embedding), "loading")

    def sample() -> float:
        torch.cuda.empty_cache()
        return timed(lambda: load_file(file.name, device=DEVICE), 1)()

    return sample


def matmul_fp8() -> Sampler:
    a, b = ((torch.rand(8192, 8192, device=DEVICE) * 2 - 1).to(torch.float8_e4m3fn) for _ in "ab")
    scale, expected = torch.tensor(0.5, device=DEVICE), (a[-1:].float() @ b.float().T).cpu() / 4

    def multiply(fast: bool) -> Sampler:
        def step() -> Tensor:
            return torch._scaled_mm(
                a, b.T, scale, scale, out_dtype=torch.bfloat16, use_fast_accum=fast
            )

        require(close(step()[-1:], expected), "product")
        return timed(step, 20)

    return fastest([multiply(False), multiply(True)])


def attention() -> Sampler:
    q, k, v = (
        (torch.rand(1, 4096, heads, 128, device=DEVICE) * 6 - 3).bfloat16().transpose(1, 2)
        for heads in (32, 8, 8)
    )
    weights = (q[0, 0, -1].float() @ k[0, 0].float().T / 128**0.5).softmax(-1)
    expected = (weights @ v[0, 0].float()).cpu()

    def by(backend: SDPBackend) -> Sampler:
        @sdpa_kernel(backend)
        def step() -> Tensor:
            return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

        require(close(step()[0, 0, -1], expected), "attention")
        return timed(step, 20)

    return fastest([by(SDPBackend.FLASH_ATTENTION), by(SDPBackend.CUDNN_ATTENTION)])


def noise(*sizes: int) -> Tensor:
    return (torch.rand(sizes, device=DEVICE) * 6 - 3).bfloat16()


def in_a_graph(step: Step) -> Sampler:
    """The time of `step`, of which a graph holds ten."""
    warm_up(step)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(10):
            step()

    def replay(_operands: Step = step) -> None:
        graph.replay()

    sample = timed(replay, 20)
    return lambda: sample() / 10


def attended(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return ((q.float() @ k.float().T / 128**0.5).softmax(-1) @ v.float()).cpu()


def decode_attention(batch: int, keys: int) -> Sampler:
    q, k, v = noise(batch, 32, 1, 128), noise(batch, 8, keys, 128), noise(batch, 8, keys, 128)

    def by(backend: SDPBackend) -> Sampler:
        @sdpa_kernel(backend)
        def step() -> Tensor:
            return functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)

        require(close(step()[0, 0, 0], attended(q[0, 0, 0], k[0, 0], v[0, 0])), "attention")
        return in_a_graph(step)

    return fastest([by(SDPBackend.FLASH_ATTENTION), by(SDPBackend.CUDNN_ATTENTION)])


def ragged_attention() -> Sampler:
    prompts = [100, 400, 700]
    lens = ([1] * 120 + prompts, [50 + index * 7919 % 1651 for index in range(120)] + prompts)
    starts = [torch.tensor([0, *each], device=DEVICE).cumsum(0).int() for each in lens]
    q, k, v = noise(sum(lens[0]), 32, 128), noise(sum(lens[1]), 8, 128), noise(sum(lens[1]), 8, 128)

    def step() -> Tensor:
        kernel = torch.ops.aten._flash_attention_forward
        result: Tensor = kernel(q, k, v, *starts, *map(max, lens), 0.0, True, False)[0]
        return result

    require(close(step()[0, 0], attended(q[0, 0], k[:50, 0], v[:50, 0])), "ragged attention")
    return in_a_graph(step)


def short_products() -> Sampler:
    layer = [(3072, 2048, False), (2048, 2048, True), (16384, 2048, False), (2048, 8192, True)]
    weights = [noise(n, k) / 12 for n, k, _ in layer]
    calls = [
        (noise(rows, k) / 12, matrix.T, noise(rows, n) / 12 if has_residual else None)
        for rows in (1, 4, 16)
        for (n, k, has_residual), matrix in zip(layer, weights, strict=True)
    ]

    def step() -> list[Tensor]:
        # Adding in place spares PyTorch a copy of the residual.
        return [x @ w if residual is None else residual.addmm_(x, w) for x, w, residual in calls]

    x, w, _ = calls[0]
    require(close(step()[0], (x.float() @ w.float()).cpu()), "product")
    return in_a_graph(step)


def new_rows() -> Sampler:
    """The host's median time for a layer's products at eight row counts that are new."""
    layer = [(3072, 2048, False), (2048, 2048, True), (16384, 2048, False), (2048, 8192, True)]
    inputs, weights, out = (
        torch.ones(size, device=DEVICE, dtype=torch.bfloat16)
        for size in (4096 * 8192, 16384 * 2048, 4096 * 16384)
    )
    counts = (17 + turn * 1237 % 4080 for turn in range(4080))

    def call(m: int, n: int, k: int, has_residual: bool) -> float:
        x, w = inputs[: m * k].view(m, k), weights[: n * k].view(n, k).T
        y = out[: m * n].view(m, n).fill_(1024)
        torch.cuda.synchronize()
        start = time.perf_counter()
        if has_residual:
            y.addmm_(x, w)
        else:
            torch.mm(x, w, out=y)
        elapsed = time.perf_counter() - start
        require(y[-1, -1].item() == k + 1024 * has_residual, "product")
        return elapsed * 1e6

    def sample() -> float:
        rows = [next(counts) for _ in range(8)]
        times = sorted(call(m, *product) for m in rows for product in layer)
        return times[len(times) // 2]

    return sample


def prepare(row: str) -> Sampler:
    if row.startswith("decode_attention_"):
        batch = int(row.removeprefix("decode_attention_"))
        return decode_attention(batch, {1: 32768, 8: 4096, 256: 1024}[batch])
    served = (decode_1b, decode_135m, load_weights, matmul_fp8, attention)
    for make in (*served, ragged_attention, short_products, new_rows):
        if row == make.__name__:
            return make()
    if row == "train_step":
        if GPU:
            return train_step(NHWC)
        return fastest([train_step(layout) for layout in (torch.contiguous_format, NHWC)])
    if row == "resnet50_onnx":
        return resnet50_onnx()
    if row == "resnet50_b1":
        return timed(resnet50_graph(1), 100) if GPU else resnet50_cpu()
    if row == "resnet50_b64":
        return timed(resnet50_graph(64), 20)
    return elementwise(row)


def peak_memory() -> dict[str, int]:
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    resnet50_graph(64)
    return {"live": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}


def main() -> None:
    torch.backends.cudnn.benchmark = True
    torch.set_num_threads(THREADS)
    samplers: dict[str, Sampler] = {}
    for line in sys.stdin:
        answer: object = True
        match line.split():
            case ["sample", row]:
                if row not in samplers:
                    samplers[row] = prepare(row)
                answer = samplers[row]()
            case ["memory"]:
                samplers.clear()
                answer = peak_memory()
        print(json.dumps(answer), flush=True)


main()
