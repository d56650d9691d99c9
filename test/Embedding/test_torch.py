"""Layers on torch tensors: as an op, compiled, captured, and over ranks."""

import gc
import weakref

import pytest
import torch

from harness import FIXTURES, LIMITS, Case, assert_close
from moe_mlir import Layer, MoeError, Options
from programs import run_ranks

CASE = Case(FIXTURES / "deepseek_v3")
# Few token counts compile quickly, and 43 tokens then take two rounds.
OPTIONS = Options(chunk_tokens=32)


def load(device, **keywords):
    return Layer.from_checkpoint(CASE.model, device=device, options=OPTIONS, **keywords)


def get_tokens(device):
    return torch.from_numpy(CASE.input).to(device, torch.bfloat16)


def check(actual, select=lambda x: x):
    expected = select(torch.from_numpy(CASE.expected))
    assert actual.dtype == torch.bfloat16
    assert_close(actual.detach().float().cpu().numpy(), expected.numpy(), LIMITS["bf16"])


def draw_experts(device, experts=6, hidden=64, width=64):
    shapes = [(experts, 2 * width, hidden), (experts, hidden, width)]
    return [torch.randn(shape, device=device, dtype=torch.bfloat16) / 8 for shape in shapes]


def shift(x):
    """The same values, at an address that is no multiple of 16."""
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


LAYOUTS = [
    lambda x: x,
    lambda x: x[::2],
    lambda x: x.T.contiguous().T,
    lambda x: x[:42].view(6, 7, -1).transpose(0, 1),
    lambda x: x[3].expand(5, -1),
    lambda x: x[:1],
    shift,
]


@pytest.mark.quick
def test_any_layout(device):
    layer, tokens = load(device), get_tokens(device)
    for select in LAYOUTS:
        output = layer(select(tokens))
        assert output.is_contiguous()
        assert output.device == tokens.device
        check(output, select)
    assert layer(tokens[:0]).shape == (0, 48)


def test_experts_from_tensors_keep_none_of_them(device):
    gate_up, down = draw_experts(device)
    x = torch.randn(11, 64, device=device, dtype=torch.bfloat16)
    weights, ids = torch.rand(11, 6, device=device, dtype=torch.bfloat16).topk(2)
    gate, up = torch.einsum("th,tknh->tkn", x.float(), gate_up[ids].float()).chunk(2, -1)
    hidden = torch.nn.functional.silu(gate) * up * weights[..., None]
    expected = torch.einsum("tkn,tkhn->th", hidden, down[ids].float())

    experts = Layer.from_experts(gate_up, down, top_k=2, options=OPTIONS)
    assert experts.weight_bytes == gate_up.nbytes + down.nbytes
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (gate_up, down)]
    del gate_up, down
    gc.collect()
    assert [storage() for storage in storages] == [None, None]
    actual = experts(x, ids, weights)
    assert_close(actual.float().cpu().numpy(), expected.cpu().numpy(), LIMITS["bf16"])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint32, torch.int64, torch.uint64], ids=str)
def test_no_id_wraps_onto_an_expert(device, dtype):
    limits = torch.iinfo(dtype)
    strays = [limits.max, limits.min or limits.max, 2**31 + 1, 2**32 + 1, 1 - 2**32, 2**63 + 1]
    strays = [stray for stray in strays if limits.min <= stray <= limits.max]
    experts = Layer.from_experts(*draw_experts(device), top_k=2, options=OPTIONS)
    x = torch.randn(len(strays), 64, device=device, dtype=torch.bfloat16)
    weights = torch.rand(len(strays), 2, device=device)
    ids = torch.tensor([[3] * len(strays), strays], dtype=dtype).to(device).T
    plain = torch.tensor([[3, -1]] * len(strays), dtype=torch.int32, device=device)
    assert torch.equal(experts(x, ids, weights), experts(x, plain, weights))


@pytest.mark.parametrize("experts_only", [False, True])
def test_opcheck(device, experts_only):
    layer, inputs = load(device, experts_only=experts_only), [get_tokens(device)[::2]]
    if experts_only:
        inputs += reversed(torch.rand(22, 24, device=device).topk(5))
    forward, rest = torch.ops.moe_mlir.forward, (layer._weights, layer._key)
    calls = [(forward.default, (inputs, *rest, None))]
    if not experts_only:
        calls.append((forward.usual, (inputs[0], *rest)))
    for call in calls:
        assert set(torch.library.opcheck(*call).values()) == {"SUCCESS"}
    # The other checks would run the backward pass.
    inputs[0].requires_grad_()
    for call in calls:
        torch.library.opcheck(*call, test_utils=("test_autograd_registration", "test_faketensor"))


def test_tracing_sees_the_op():
    from torch.fx.experimental.proxy_tensor import make_fx

    layer, tokens = load("cpu"), get_tokens("cpu")
    traced = make_fx(lambda x: layer(x))(torch.zeros_like(tokens))
    assert "moe_mlir.forward.usual" in traced.code
    check(traced(tokens))


def test_compiled_in_one_graph_for_any_count_and_any_layer_of_a_shape():
    layer, tokens, graphs = load("cpu"), get_tokens("cpu"), []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda f, x: f(x), fullgraph=True, dynamic=True, backend=keep)
    for count, each in [(43, layer), (7, layer), (20, load("cpu"))]:
        check(compiled(each, tokens[:count].clone()), lambda x, count=count: x[:count])
    assert len(graphs) == 1


def test_inductor(device):
    """On a GPU, Triton compiles the kernels around ours, and all are replayed as a CUDA graph."""
    layer, tokens = load(device), get_tokens(device)
    if device == "cpu":
        compiled = torch.compile(lambda x: layer(x), fullgraph=True)
        check(compiled(tokens))
        check(compiled(torch._neg_view(-tokens)))
        return
    compiled = torch.compile(lambda x: -layer(x * 0.5), fullgraph=True, mode="reduce-overhead")
    for turn in range(4):
        check(compiled(2 * tokens.roll(turn, 0)), lambda x, turn=turn: -x.roll(turn, 0))


def test_beside_the_llvm_of_triton():
    triton = pytest.importorskip("triton")
    assert triton._C.libtriton.ir.context()
    check(load("cpu")(get_tokens("cpu")))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_only_asking_for_gradients_is_an_error(is_compiled):
    layer, tokens = load("cpu"), get_tokens("cpu").requires_grad_()
    call = torch.compile(
        lambda x: layer(x), fullgraph=True, backend="aot_eager", disable=not is_compiled
    )
    output = call(tokens)
    check(output)
    with pytest.raises(MoeError, match="moe_mlir computes no gradients"):
        output.sum().backward()


def test_layer_made_in_inference_mode_serves_outside_it():
    with torch.inference_mode():
        layer = load("cpu")
        check(layer(get_tokens("cpu")))
    check(layer(get_tokens("cpu").requires_grad_()))


def test_layer_frees_the_memory_that_its_weights_leave(device, monkeypatch):
    """As compressed weights do, which a layer this small would not have."""
    first = load(device)
    monkeypatch.setattr(first._runner.instance, "weight_bytes", 4 * first.weight_bytes)
    layer, tokens = load(device), get_tokens(device)
    assert first.weight_bytes <= layer.weight_bytes < 1.05 * first.weight_bytes
    check(layer(tokens))
    check(torch.ops.moe_mlir.forward.usual(tokens, layer._weights, layer._key))


def test_wrong_tensors_are_refused(device):
    layer, tokens = load(device), get_tokens(device)
    with pytest.raises(TypeError, match="to hold bfloat16, found float32"):
        layer(tokens.float())
    with pytest.raises(ValueError, match=f"'hidden_states' on {tokens.device}, found"):
        layer(tokens.to("meta" if device == "cpu" else "cpu"))
    with pytest.raises(ValueError, match="bytes of packed weights"):
        torch.ops.moe_mlir.forward([tokens], layer._weights[1:], layer._key, None)


def test_ranks_of_a_group(device, tmp_path):
    run_ranks("torch_rank.py", 2, tmp_path, device)


def test_device_0_is_the_first_gpu_wherever_the_weights_are():
    def make():
        return Layer.from_experts(*draw_experts("cpu"), top_k=2, device=0, options=OPTIONS)

    if torch.cuda.is_available():
        assert make()._weights.device == torch.device(0)
    else:
        with pytest.raises(MoeError, match="'cuda:0': torch finds no GPU"):
            make()


@pytest.mark.gpu
def test_runs_on_the_current_stream():
    layer, tokens, side = load("cuda"), get_tokens("cuda"), torch.cuda.Stream()
    late = torch.zeros_like(tokens)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
        late.copy_(tokens)
        check(layer(late))


@pytest.mark.gpu
def test_cuda_graph():
    layer, tokens, graph = load("cuda"), get_tokens("cuda"), torch.cuda.CUDAGraph()
    given = torch.zeros_like(tokens)
    with torch.cuda.graph(graph):
        outputs = [layer(given), layer(given[:1])]
    for turn in range(3):
        given.copy_(tokens.roll(turn, 0))
        graph.replay()
        check(outputs[0], lambda x, turn=turn: x.roll(turn, 0))
        assert torch.equal(outputs[1], layer(given[:1]))


@pytest.mark.gpu
def test_layers_share_one_workspace():
    layers, tokens = [load("cuda") for _ in range(4)], get_tokens("cuda")

    def find_peak(count):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        for layer in layers[:count]:
            layer(tokens)
        assert torch.cuda.memory_allocated() == before
        return torch.cuda.max_memory_allocated() - before

    assert find_peak(4) == find_peak(1) > tokens.nbytes
