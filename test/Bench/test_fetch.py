"""Unpacking the peers from a wheel."""

import zipfile

import pytest

from bench import fetch
from bench.errors import BenchError

FUSED_MOE = "vllm/model_executor/layers/fused_moe/"
WANTED = {
    "fused_moe.py": FUSED_MOE,
    "configs/E=8,N=64,device_name=NVIDIA_H100_80GB_HBM3.json": FUSED_MOE,
    "configs/E=8,N=64,device_name=NVIDIA_H200,dtype=fp8_w8a8.json": FUSED_MOE,
    "utils.py": FUSED_MOE,
    "triton_kernels/__init__.py": "vllm/third_party/",
    "triton_kernels/details/product.py": "vllm/third_party/",
    "deep_gemm/__init__.py": "vllm/third_party/",
    "deep_gemm/_C.cpython-311-x86_64-linux-gnu.so": "vllm/third_party/",
    "deep_gemm/include/cute/tensor.hpp": "vllm/third_party/",
}
UNWANTED = [
    "vllm/_C.abi3.so",
    "vllm/third_party/deep_gemm/include/empty/",
    FUSED_MOE + "layer.py",
    FUSED_MOE + "configs/E=8,N=64,device_name=NVIDIA_B200.json",
]


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    monkeypatch.setattr(fetch, "ROOT", tmp_path)

    def unpack_names(names):
        with zipfile.ZipFile(tmp_path / "vllm.whl", "w") as wheel:
            for name in names:
                wheel.writestr(name, "")
        peers = fetch.VLLM.folder
        fetch.unpack(fetch.VLLM, tmp_path / "vllm.whl", peers)
        return {str(path.relative_to(peers)) for path in peers.rglob("*") if path.is_file()}

    return unpack_names


def test_only_the_peers_are_unpacked(unpack):
    assert unpack([prefix + name for name, prefix in WANTED.items()] + UNWANTED) == set(WANTED)


def test_a_missing_file_costs_only_its_peer(unpack):
    unpack([prefix + name for name, prefix in WANTED.items()])
    assert all(map(fetch.VLLM.is_fetched, fetch.VLLM.wanted))
    (fetch.VLLM.folder / "utils.py").unlink()
    assert [peer for peer in fetch.VLLM.wanted if not fetch.VLLM.is_fetched(peer)] == ["vllm"]


def test_a_wheel_without_a_peer_is_refused(unpack):
    with pytest.raises(BenchError, match=r"holds no .*fused_moe\.py"):
        unpack(UNWANTED)
