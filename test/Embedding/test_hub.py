"""Names on the Hub in place of folders. The client reads its settings once, so it runs apart."""

import json
import re
import shutil
import struct
import sys
import textwrap

import numpy as np
import pytest

from described import make_example
from harness import FIXTURES, LIMITS, Case, assert_close
from mock_hub import GATED, NAME, MockHub
from moe_mlir import Layer
from programs import run, run_ranks

CASE = Case(FIXTURES / "deepseek_v3")
INDEX = "model.safetensors.index.json"
DESCRIPTION = {"config.json", INDEX}
UNWANTED = {"tokenizer.json": b"{}", "pytorch_model.bin": b"x", "original/config.json": b"{}"}
PROLOGUE = f"""
import sys
sys.modules["torch"] = None
import numpy
from moe_mlir import Layer, MoeError, Options
NAME = {NAME!r}
def load(name=NAME, *args, families=None, **keywords):
    options = Options(chunk_tokens=64, families=families)
    return Layer.from_checkpoint(name, *args, dtype="float32", options=options, **keywords)
def refuse(*args, **keywords):
    try:
        load(*args, **keywords)
    except MoeError as error:
        print(" ".join(str(error).split()))
"""


@pytest.fixture
def hub(tmp_path):
    with MockHub(tmp_path / "home") as server:
        yield server
        server.shutdown()


@pytest.fixture
def python(hub, tmp_path):
    """Runs code, and returns the lines that it prints."""

    def run_code(code, **variables):
        script = PROLOGUE + textwrap.dedent(code)
        output = run(sys.executable, "-c", script, cwd=tmp_path, env=hub.environment | variables)
        return output.decode().splitlines()

    return run_code


@pytest.fixture
def check(python, tmp_path):
    """The layer that an expression makes must give the case's result."""

    def check_layer(layer, case=CASE, **variables):
        np.save(tmp_path / "input.npy", case.input)
        python(f"numpy.save('output.npy', {layer}(numpy.load('input.npy')))", **variables)
        assert_close(np.load(tmp_path / "output.npy"), case.expected, LIMITS["f32"])

    return check_layer


def read_tensors(folder):
    """Each one's entry and bytes, as numpy lacks some of their types."""
    tensors = {}
    for path in folder.glob("*.safetensors"):
        data = path.read_bytes()
        start = 8 + struct.unpack_from("<Q", data)[0]
        for name, entry in json.loads(data[8:start]).items():
            if name != "__metadata__":
                tensors[name] = entry, data[start:][slice(*entry["data_offsets"])]
    return tensors


def reshard(folder, choose_shard):
    """A model's files, with each tensor in the shard that the function names."""
    shards, places = {}, {}
    for name, (entry, data) in read_tensors(folder).items():
        places[name] = f"{choose_shard(name)}.safetensors"
        header, body = shards.setdefault(places[name], ({}, bytearray()))
        header[name] = entry | {"data_offsets": [len(body), len(body) + len(data)]}
        body += data
    files = {"config.json": (folder / "config.json").read_bytes()}
    files[INDEX] = json.dumps({"weight_map": places}).encode()
    for shard, (header, body) in shards.items():
        text = json.dumps(header).encode()
        files[shard] = struct.pack("<Q", len(text)) + text + body
    return files | UNWANTED


def name_part(tensor):
    """Such as `1-gate`, `1-experts` or `0-self_attn`."""
    match = re.search(r"layers\.(\d+)\.(?:mlp\.|ffn\.)?(\w+)", tensor)
    return f"{match[1]}-{match[2]}" if match else "rest"


def list_shards(*parts):
    return {f"{part}.safetensors" for part in parts}


SHARDS = list_shards("1-gate", "1-experts", "1-shared_experts")


def test_first_moe_layer_fetches_its_shards_once_and_then_works_offline(hub, check, python):
    hub.publish(reshard(CASE.model, name_part))
    check("load()")
    assert hub.take_files() == DESCRIPTION | SHARDS
    check("load(NAME, 1)")
    assert hub.take_files() == set()
    before = hub.num_requests
    check("load()", HF_HUB_OFFLINE="1")
    assert hub.num_requests == before


def test_chosen_layer_and_what_is_missing_offline(hub, python, check, tmp_path):
    """Layer 0 is a copy of the fixture's MoE layer, of which nothing may be fetched."""
    files = reshard(CASE.model, name_part)
    places = json.loads(files[INDEX])["weight_map"]
    copies = {
        n.replace("layers.1.", "layers.0."): "first.safetensors" for n in places if ".1." in n
    }
    kept = {name: shard for name, shard in places.items() if "layers.0." not in name}
    copies = {name: shard for name, shard in copies.items() if name not in kept}
    config = json.loads(files["config.json"]) | {"first_k_dense_replace": 0}
    files["config.json"] = json.dumps(config).encode()
    files[INDEX] = json.dumps({"weight_map": kept | copies}).encode()
    hub.publish(files)
    check("load(NAME, 1)")
    assert hub.take_files() == DESCRIPTION | SHARDS
    shard, model = python("refuse(); refuse('example/other')", HF_HUB_OFFLINE="1")
    assert re.search(r"'example/moe', and its first\.safetensors cannot .*HF_HUB_OFFLINE", shard)
    assert re.search(r"'example/other'.*HF_HUB_OFFLINE is set, and the cache lacks it", model)
    [message] = python("refuse()")
    assert re.search(r"first\.safetensors cannot be fetched from the Hub: 404", message)


def test_revision_with_one_file(hub, check):
    other = Case(FIXTURES / "qwen3_moe-f32")
    hub.publish(reshard(CASE.model, name_part))
    hub.publish({path.name: path.read_bytes() for path in other.model.iterdir()} | UNWANTED, "v2")
    check("load(revision='v2')", other)
    assert hub.take_files() == {"config.json", "model.safetensors"}


@pytest.mark.parametrize("name", ["gptqmodel-v1-order", "compressed-fp8-tensor"])
def test_scales_in_shards_of_their_own(hub, python, name):
    folder = FIXTURES / "quantised" / name / "model"
    files = reshard(folder, lambda n: n.rpartition(".")[2] if ".mlp." in n else "rest")
    side_files = {"quantize_config.json", "quant_config.json", "quantization_config.json"}
    side_files.add("hf_quant_config.json")
    hub.publish(files | {file: json.dumps({"note": file}).encode() for file in side_files})
    python("Layer.from_checkpoint(NAME, options=Options(chunk_tokens=1))")
    assert hub.take_files() == files.keys() - {"rest.safetensors", *UNWANTED} | side_files


def test_described_family(hub, check, tmp_path):
    case, families = make_example(tmp_path / "described")
    hub.publish(reshard(case.model, lambda name: "block" if ".ffn." in name else "rest"))
    check(f"load(families={str(families)!r})", case)
    assert hub.take_files() == DESCRIPTION | list_shards("block")


def test_weights_of_a_module(hub, check, emit):
    module = emit(CASE.model, "--target=cpu", "--dtype=f32", "--chunk-tokens=64")
    hub.publish(reshard(CASE.model, name_part), "v2")
    check(f"Layer.from_module({str(module)!r}, NAME, revision='v2')")
    assert hub.take_files() == DESCRIPTION | SHARDS


def test_ranks_of_a_module_fetch_their_own_shards_in_step(hub, emit, tmp_path):
    def choose_shard(name):
        match = re.search(r"\.experts\.(\d+)", name)
        return f"experts-{min(int(match[1]), 12) // 4}" if match else name_part(name)

    flags = ["--ranks=2", "--parallel=ep", "--dispatcher=local", "--chunk-tokens=64"]
    module = emit(CASE.model, "--target=cpu", "--dtype=f32", *flags)
    hub.publish(reshard(CASE.model, choose_shard))
    run_ranks("hub_ranks.py", 2, tmp_path, module, env=hub.environment)
    held = [
        sorted(path.stem for path in tmp_path.glob(f"home-{rank}/**/experts-*.safetensors"))
        for rank in range(2)
    ]
    assert held == [["experts-0", "experts-1", "experts-2"], ["experts-3"]]


def test_balancing_fetches_only_the_config(hub, python, tmp_path):
    hub.publish(reshard(CASE.model, name_part), "v2")
    (tmp_path / "loads-1.json").write_text(json.dumps({"version": 1, "loads": [1] * 24}))
    code = """
        from moe_mlir.charts import draw_balance
        print(draw_balance(".", NAME, ranks=4, revision="v2").axes[0].patches[0].get_height())
    """
    assert python(code) == ["6"]
    assert hub.take_files() == {"config.json"}


def test_refusals_fetch_no_weights(hub, python):
    files = reshard(CASE.model, name_part)
    hub.publish(files)
    hub.publish({"config.json": files["config.json"]} | UNWANTED, "pickles")
    hub.publish(UNWANTED | {INDEX: files[INDEX]}, "bare")
    messages = {
        "'example/other'": "no folder 'example/other', and the Hub has no such model",
        repr(GATED): "'example/gated' is gated",
        "revision='v9'": "'example/moe' has no revision 'v9'",
        "revision='pickles'": "has neither .* on the Hub; only weights in safetensors",
        "revision='bare'": "has no config.json on the Hub",
        "NAME, 0": "layer 0 .*dense",
    }
    printed = python("\n".join(f"refuse({arguments})" for arguments in messages))
    for expected, found in zip(messages.values(), printed, strict=True):
        assert re.search(expected, found)
    assert hub.asked == DESCRIPTION


def test_without_the_library(hub, python):
    [message] = python("sys.modules['huggingface_hub'] = None; refuse()")
    assert "needs huggingface_hub; install moe-mlir[hub]" in message


def test_paths_never_reach_the_hub(hub, check, python, tmp_path):
    hub.publish(UNWANTED)
    shutil.copytree(CASE.model, tmp_path / NAME)
    check("load()")
    paths = ["'model'", "'./a/b'", "'a/b/c'", "'a/config.json'", "pathlib.Path('a/b')"]
    printed = python("import pathlib\n" + "\n".join(f"refuse({path})" for path in paths))
    assert [re.sub(r" '.*'$", "", line) for line in printed] == ["there is no folder"] * len(paths)
    assert hub.num_requests == 0


def test_only_a_name_takes_a_revision(tmp_path):
    with pytest.raises(ValueError, match="a revision is for a name on the Hub, found the path"):
        Layer.from_checkpoint(CASE.model, revision="main")
    with pytest.raises(ValueError, match="a revision is for a name on the Hub, found tensors"):
        Layer.from_module(tmp_path / "layer.moe", {}, revision="main")
