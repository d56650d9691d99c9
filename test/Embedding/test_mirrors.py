"""Compact weights, and the parameters that stand for packed ones in a serving engine."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moe_mlir import Experts, ExpertsConfig, MoeError, Options, PackedTensors
from moe_mlir._mirrors import Mirror, Mirrors, settle_all

NAMES = {"gate_up": "w13", "down": "w2"}
CONFIG = ExpertsConfig(top_k=2, packed=True, compact=True)


def draw(device="cpu"):
    sizes = {"gate_up": (4, 256, 128), "down": (4, 128, 128)}
    return {name: torch.randn(size, device=device).bfloat16() / 8 for name, size in sizes.items()}


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.expected = draw()
        for name, key in NAMES.items():
            self.register_parameter(key, torch.nn.Parameter(self.expected[name].clone(), False))
        self.w2.loader = "kept"
        self.originals = self.w13, self.w2
        self.packed = PackedTensors(Experts(self.expected, CONFIG), self.expected)

    def mirror(self):
        self.mirrors = Mirrors(self, NAMES, self.packed)
        return self

    def check(self):
        settle_all()
        for name, tensor in self.packed.unpack().items():
            assert torch.equal(tensor, self.expected[name])


def test_threads_may_write_to_several_layers():
    blocks = [Block().mirror() for _ in range(2)]

    def fill(block):
        for row in range(64):
            for tensor in block.w2, block.expected["down"]:
                tensor[:, row] = row

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, blocks))
    for block in blocks:
        block.check()


def set_data(tensor):
    tensor.data = torch.ones(tensor.shape, dtype=tensor.dtype)


WRITES = {
    "shard": lambda p: p.data[2].narrow(0, 64, 32).copy_(torch.ones(32, 128)),
    "transposed": lambda p: p.mT[1, :5].mul_(3),
    "index": lambda p: p.__setitem__((torch.tensor([0, 3]), 7), 2.0),
    "chunks": lambda p: p.reshape(4, -1).chunk(2, 1)[1].zero_(),
    "bytes": lambda p: p.view(torch.uint8)[..., ::2].fill_(1),
    "out": lambda p: torch.neg(p[0], out=p[1]),
    "converted": lambda p: p.to(torch.float32).zero_(),
    "unconverted": lambda p: p.to(p.dtype).contiguous().zero_(),
    "data": set_data,
}


@pytest.mark.quick
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writes_reach_the_packed_weights(write, mode):
    block = Block().mirror()
    with mode():
        write(block.w2)
    write(block.expected["down"])
    block.check()


def test_mirrors_are_the_same_parameters():
    block = Block().mirror()
    assert block.w13 is block.originals[0]
    assert isinstance(block.w2, Mirror)
    assert isinstance(block.w2, torch.nn.Parameter)
    assert block.w2.loader == "kept"
    file = io.BytesIO()
    torch.save(block.state_dict(), file)
    file.seek(0)
    for state in torch.load(file), copy.deepcopy(block.state_dict()):
        assert torch.equal(state["w13"], block.expected["gate_up"])


def test_one_layer_is_plain_at_a_time():
    first, second = Block().mirror(), Block().mirror()
    first.load_state_dict(second.state_dict())
    assert sum(block.mirrors._plain is not None for block in (first, second)) == 1
    first.expected = second.expected
    first.check()
    second.check()


def test_replaced_parameter_is_taken_in():
    block = Block().mirror()
    block.expected["down"] = draw()["down"]
    block.w2 = torch.nn.Parameter(block.expected["down"].clone(), False)
    block.check()
    assert isinstance(block.w2, Mirror)


@pytest.mark.parametrize(
    "use", [lambda p: p.data_ptr(), lambda p: p[0].untyped_storage(), lambda p: p.transpose_(1, 2)]
)
def test_use_of_the_memory_names_the_remedy(use):
    with pytest.raises(RuntimeError, match="MOE_MLIR_COMPRESSION=never"):
        use(Block().mirror().w2)


def test_parameters_with_views_stay_as_they_are():
    block = Block()
    view = block.w2[0]
    with pytest.raises(RuntimeError):
        block.mirror()
    assert type(block.w13) is torch.nn.Parameter
    assert torch.equal(block.w13, block.expected["gate_up"])
    assert view.data_ptr() == block.w2.data_ptr()


def test_compact_weights_need_their_own_class():
    tensors = draw()
    with pytest.raises(MoeError, match="use a PackedTensors"):
        Experts(tensors, CONFIG).pack(tensors)
    with pytest.raises(ValueError, match="only with packed=True"):
        Experts(tensors, ExpertsConfig(top_k=2, compact=True))


@pytest.mark.gpu
def test_graph_reads_weights_that_compress_less():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper compresses")
    tensors = draw("cuda")
    experts = Experts(tensors, CONFIG, options=Options(compression="always"))
    packed = PackedTensors(experts, tensors)
    plain_bytes = sum(tensor.nbytes for tensor in tensors.values())
    assert packed.nbytes < 0.775 * plain_bytes
    inputs = (
        torch.randn(8, 128, device="cuda").bfloat16(),
        torch.randint(4, (8, 2), device="cuda", dtype=torch.int32),
        torch.rand(8, 2, device="cuda"),
    )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = experts(*inputs, tensors=packed.tensors)
    for tensor in tensors.values():
        tensor *= 0.25 ** torch.randint_like(tensor, 30)
    packed.pack(tensors)
    graph.replay()
    assert packed.nbytes > plain_bytes
    assert all(torch.equal(tensor, tensors[name]) for name, tensor in packed.unpack().items())
    expected = Experts(tensors, ExpertsConfig(top_k=2))(*inputs, tensors=tensors)
    assert (output - expected).float().norm() < 1e-3 * expected.float().norm()
