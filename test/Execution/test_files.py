"""Files as users have them give what clean ones give, or a message that says what to do."""

import json
import os
import resource
import shutil
import struct

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness import FIXTURES, LIMITS, Case, Shape, assert_close
from hub import INDEX, make_snapshot

TENSOR = "model.layers.1.mlp.experts.10.up_proj.weight"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 99\n"
CLEAN = Case(FIXTURES / "deepseek_v3")


@pytest.fixture
def model(tmp_path):
    """A copy of `CLEAN`, free to damage. Its layer lies in three shards."""
    return shutil.copytree(CLEAN.model, tmp_path / "model")


@pytest.fixture
def shard(model):
    """The one that holds `TENSOR`."""
    return model / json.loads((model / INDEX).read_text())["weight_map"][TENSOR]


@pytest.fixture
def assert_same(cpu):
    def assert_same(model, tokens=CLEAN.input_file):
        actual = cpu.output(model, "--input", tokens)
        assert actual.tobytes() == cpu.output(*CLEAN.args).tobytes()

    return assert_same


def read_shard(path):
    data = path.read_bytes()
    end = 8 + struct.unpack_from("<Q", data)[0]
    return json.loads(data[8:end]), data[end:]


def write_shard(path, header, data):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def edit_json(path, edit):
    contents = json.loads(path.read_text())
    edit(contents)
    path.write_text(json.dumps(contents))


def test_hub_cache_snapshot(assert_same, model, tmp_path):
    snapshot = make_snapshot(model)
    assert_same(snapshot)
    (tmp_path / "link").symlink_to(snapshot)
    assert_same(f"{tmp_path}/link/")


@pytest.mark.parametrize(
    "name", ["my model (v2)", "modèle 模型", "{e} $x 'a\"\\", "a.mlir", "a.bin"]
)
def test_odd_path(assert_same, model, tmp_path, name):
    folder = model.rename(tmp_path / name)
    assert_same(folder, shutil.copy(CLEAN.input_file, folder / "my input.safetensors"))


def test_byte_order_mark_and_crlf(assert_same, model):
    for path in (model / "config.json", model / INDEX):
        assert b"\n" in path.read_bytes()
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert_same(model)


def test_shards_of_another_writer(assert_same, model):
    """Odd headers, keys against the order of the data, and a byte before every tensor."""
    for path in model.glob("*.safetensors"):
        old, data = read_shard(path)
        old.pop("__metadata__", None)
        header, parts = {}, b""
        for name, entry in old.items():
            pad = {"dtype": "U8", "shape": [], "data_offsets": [len(parts), len(parts) + 1]}
            header[f"scalar.{name}"] = pad
            header[f"empty.{name}"] = pad | {"shape": [0, 3], "data_offsets": [len(parts)] * 2}
            start = len(parts) + 1
            parts += b"\0" + data[slice(*entry["data_offsets"])]
            header[name] = entry | {"data_offsets": [start, len(parts)]}
        text = json.dumps(dict(reversed(header.items())), indent=1).encode()
        write_shard(path, text + b" " * (1 - len(text) % 2), parts)
    assert_same(model)


def test_tensors_beyond_4_gib(assert_same, model, shard):
    hole = 5 * 10**9 + 1
    header, data = read_shard(shard)
    header.pop("__metadata__", None)
    for entry in header.values():
        entry["data_offsets"] = [hole + offset for offset in entry["data_offsets"]]
    header["hole"] = {"dtype": "U8", "shape": [hole], "data_offsets": [0, hole]}
    write_shard(shard, header, b"")
    with shard.open("r+b") as file:
        file.seek(hole, os.SEEK_END)
        file.write(data)
    assert_same(model)
    shard.unlink()


def test_twelve_layers_and_experts_over_many_files(cpu, tmp_path):
    """No name is taken for another that it begins, and no order comes from the alphabet."""
    shape, random = Shape(16, 8, 12, 12), np.random.default_rng(0)
    layers = [
        {name: random.standard_normal(size, np.float32) for name, size in sizes.items()}
        for sizes in map(shape.tensor_shapes, range(12))
    ]
    tensors = {name: values for layer in layers for name, values in layer.items()}
    files = {name: f"part-{random.integers(12)}.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, tmp_path / file)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": files}))
    shape.write_config(tmp_path, num_hidden_layers=12, dtype="float32", hidden_act="relu")

    x = random.standard_normal((5, 16))
    for layer in (1, 10, 11):
        router, *projections = layers[layer].values()
        gate, up, down = (np.array(projections[first::3]) for first in range(3))
        scores = np.exp(x @ router.T)
        hidden = np.maximum(gate @ x.T, 0) * (up @ x.T)
        expected = np.einsum("te,eht->th", scores / scores.sum(1)[:, None], down @ hidden)
        assert_close(cpu.apply(x, tmp_path, "--layer", layer), expected, LIMITS["f32"])


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["<f2", ">f2", "<f4", ">f4", "<f8", ">f8", "<g", ">g"])
def test_npy_of_any_float_type_and_order(cpu, tmp_path, dtype, order):
    # Every type holds these exactly.
    tokens = np.round(CLEAN.input[:12] * 16).reshape(3, 4, -1) / 16
    path = tmp_path / "input.npy"
    with path.open("wb") as file:
        version = (1, 0) if order == "C" else (3, 0)
        np.lib.format.write_array(file, tokens.astype(dtype, order), version)
    actual = cpu.output(CLEAN.model, "--input", path)
    np.testing.assert_array_equal(actual.astype(np.float32), cpu.apply(tokens, CLEAN.model))


def assert_says(message, *parts):
    assert message.count("\n") == 1, message
    for part in parts:
        assert part in message


@pytest.mark.parametrize("dtype", [np.int32, np.complex64, ml_dtypes.bfloat16])
def test_npy_of_another_type(refuse, tmp_path, dtype):
    """NumPy stores bf16 as two bytes of no type."""
    np.save(tmp_path / "input.npy", CLEAN.input.astype(dtype))
    message = refuse(CLEAN.model, "--input", tmp_path / "input.npy")
    assert_says(message, "input.npy", "astype('float32')")


@pytest.mark.parametrize(
    ("damage", "parts"),
    [
        (lambda data: b"", ["truncated", "download"]),
        (lambda data: data[:100], ["truncated", "download"]),
        (lambda data: data[:-1], ["truncated", "download"]),
        (lambda data: data + b"\0", ["1 bytes follow"]),
        (lambda data: LFS_POINTER, ["git lfs pull"]),
        (lambda data: b"<!DOCTYPE html>Sign in", ["not a safetensors file", "download"]),
    ],
    ids=["empty", "in-header", "in-data", "extended", "pointer", "web-page"],
)
def test_damaged_shard(refuse, model, shard, damage, parts):
    shard.write_bytes(damage(shard.read_bytes()))
    assert_says(refuse(model), shard.name, *parts)


@pytest.mark.parametrize(
    ("fixture", "name", "keep", "part"),
    [
        ("deepseek_v4-hash", "model.safetensors", -1, "truncated"),
        ("deepseek_v3", "model-00002-of-00003.safetensors", -1, "truncated"),
        ("deepseek_v3", INDEX, 200, "invalid JSON"),
        ("deepseek_v3", INDEX, None, "download the index"),
    ],
)
def test_damaged_checkpoint_is_not_emitted(cpu, tmp_path, fixture, name, keep, part):
    model = shutil.copytree(FIXTURES / fixture / "model", tmp_path / "model")
    data = (model / name).read_bytes()
    (model / name).unlink()
    if keep:
        (model / name).write_bytes(data[:keep])
    assert_says(cpu.refuse(model, "--emit", "moe"), name, part)


def test_folder_without_weights_is_emitted_as_its_config(cpu, tmp_path):
    config = shutil.copy(CLEAN.model / "config.json", tmp_path)
    shutil.copy(CLEAN.input_file, tmp_path)
    assert cpu(tmp_path, "--emit", "moe").stdout == cpu(config, "--emit", "moe").stdout != ""


@pytest.mark.parametrize(
    ("stored", "dtype", "value", "shown"),
    [
        (np.float32, "f16", 1e5, "100000"),
        (np.float32, "f16", -65520, "-65520"),
        (ml_dtypes.bfloat16, "f16", 65536, "65536"),
        (np.float32, "bf16", 3.4e38, "3.4e+38"),
        (np.float64, "f32", 1e39, "1e+39"),
    ],
)
def test_input_beyond_the_layers_type(refuse, tmp_path, stored, dtype, value, shown):
    tokens = CLEAN.input[:6].reshape(2, 3, -1).astype(stored)
    tokens[0, 0, :2], tokens[1, 2, 7] = [np.inf, np.nan], value
    save_file({"hidden_states": tokens}, tmp_path / "x.safetensors")
    message = refuse(CLEAN.model, "--dtype", dtype, "--input", tmp_path / "x.safetensors")
    assert_says(message, "x.safetensors", "'hidden_states'", f"{shown} at [1, 2, 7]", f"of {dtype}")


def test_input_that_rounds_to_the_largest_value_is_taken(cpu):
    tokens = CLEAN.input[:2].copy()
    tokens[0, 0] = 65519
    actual, exact = (
        cpu.reference().apply(given, CLEAN.model, "--dtype", "f16")
        for given in (tokens, tokens.astype(np.float16))
    )
    assert actual.tobytes() == exact.tobytes()


def test_long_double_beyond_f64(refuse, tmp_path):
    tokens = CLEAN.input[:2].astype(np.longdouble)
    tokens[0, 5] = np.longdouble("1e400")
    np.save(tmp_path / "x.npy", tokens)
    assert_says(refuse(CLEAN.model, "--input", tmp_path / "x.npy"), "1e+400 as its element 5")


@pytest.mark.parametrize(
    ("stored", "dtype", "value"), [(ml_dtypes.bfloat16, "f16", 2.0**17), (np.float64, "f32", 1e39)]
)
def test_weight_beyond_the_layers_type(refuse, model, shard, stored, dtype, value):
    tensors = {name: values.copy() for name, values in load_file(shard).items()}
    tensors[TENSOR] = tensors[TENSOR].astype(stored)
    tensors[TENSOR][3, 5] = value
    save_file(tensors, shard)
    assert_says(refuse(model, "--dtype", dtype), shard.name, TENSOR, f"{value:g} at [3, 5]")


@pytest.mark.parametrize(
    ("value", "part"),
    [(2**32, "at [4, 1], which is beyond the range of i32"), (999, "found 999 in row 4")],
)
def test_table_with_an_id_that_is_no_expert(refuse, tmp_path, value, part):
    model = shutil.copytree(FIXTURES / "deepseek_v4-hash/model", tmp_path / "model")
    tensors = {name: t.copy() for name, t in load_file(model / "model.safetensors").items()}
    [table] = (name for name in tensors if tensors[name].dtype == np.int64)
    tensors[table][4, 1] = value
    save_file(tensors, model / "model.safetensors")
    assert_says(refuse(model), table, part)


@pytest.mark.parametrize("name", ["config.json", INDEX])
@pytest.mark.parametrize(
    ("damage", "part"),
    [
        (lambda data: LFS_POINTER, "git lfs pull"),
        (lambda data: data[:200], "invalid JSON at line"),
        (lambda data: data.decode().encode("utf-16"), "save it as UTF-8"),
    ],
    ids=["pointer", "truncated", "utf-16"],
)
def test_damaged_json(refuse, model, name, damage, part):
    (model / name).write_bytes(damage((model / name).read_bytes()))
    assert_says(refuse(model), name, part)


def test_missing_shard(refuse, model, shard):
    shard.unlink()
    assert_says(refuse(model), shard.name, "download")


@pytest.mark.parametrize("name", ["config.json", INDEX, "model-00002-of-00003.safetensors"])
def test_snapshot_without_a_blob(refuse, model, name):
    snapshot = make_snapshot(model)
    (snapshot / name).resolve().unlink()
    assert_says(refuse(snapshot), name, "is a link to '../../blobs/", "cp -rL")


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("pytorch_model-00001-of-00002.bin", "save_pretrained"),
        ("model-Q4_K_M.gguf", "download the model's safetensors"),
        ("model-00001-of-00003.safetensors", "download the index"),
    ],
)
def test_only_other_weights(refuse, model, name, advice):
    for path in list(model.glob("model*")):
        path.unlink()
    (model / name).write_bytes(b"weights")
    assert_says(refuse(model), name, advice)


@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors"])
def test_weights_in_place_of_the_model(refuse, tmp_path, name):
    (tmp_path / name).write_bytes(b"weights")
    assert_says(refuse(tmp_path / name), name, "a checkpoint's folder")


def test_no_weights(refuse, model):
    for path in list(model.glob("model*")):
        path.unlink()
    assert_says(refuse(model), "model.safetensors", "random weights")


def test_dense_model(refuse, model):
    edit_json(model / "config.json", lambda config: config.update(model_type="llama"))
    assert_says(refuse(model), "config.json", "llama", "--families")


def test_missing_tensor(refuse, model):
    edit_json(model / INDEX, lambda index: index["weight_map"].pop(TENSOR))
    assert_says(refuse(model), TENSOR, "check that the weights belong")


def test_tensor_missing_from_its_shard(refuse, model, shard):
    save_file({name: t for name, t in load_file(shard).items() if name != TENSOR}, shard)
    assert_says(refuse(model), TENSOR, shard.name, "same revision")


@pytest.mark.parametrize(
    ("change", "part"),
    [
        (lambda values: values.T.copy(), "check that the weights belong"),
        (lambda values: values.astype(ml_dtypes.float8_e4m3fn), "quantization_config"),
    ],
    ids=["transposed", "fp8"],
)
def test_other_tensor(refuse, model, shard, change, part):
    tensors = {name: values.copy() for name, values in load_file(shard).items()}
    save_file(tensors | {TENSOR: change(tensors[TENSOR])}, shard)
    assert_says(refuse(model), TENSOR, shard.name, part)


def test_tensor_in_two_shards(refuse, model, shard):
    other = next(path for path in model.glob("*.safetensors") if path != shard)
    tensors = {name: values.copy() for name, values in load_file(other).items()}
    save_file(tensors | {TENSOR: load_file(shard)[TENSOR]}, other)
    assert_says(refuse(model), TENSOR, shard.name, other.name)


@pytest.mark.parametrize(
    ("changes", "parts"),
    [
        ({"n_routed_experts": 48}, ["no tensor", "check that the weights belong"]),
        ({"hidden_size": 128}, ["mlp.gate.weight", "128"]),
        ({"n_shared_experts": 0}, ["unused tensor", "shared_experts"]),
    ],
    ids=["experts", "hidden", "shared"],
)
def test_config_of_another_model(refuse, model, changes, parts):
    edit_json(model / "config.json", lambda config: config.update(changes))
    assert_says(refuse(model), *parts)


def test_shard_outside_the_folder(refuse, model, shard):
    path = f"../model/{shard.name}"
    edit_json(model / INDEX, lambda index: index["weight_map"].update({TENSOR: path}))
    assert_says(refuse(model), INDEX, TENSOR, "within the folder")


@pytest.mark.parametrize(
    "options",
    [
        "--output output.safetensors",
        "--output output.npy",
        "--record-routing routing.safetensors",
        "--record-loads loads.json",
        "--emit moe -o layer.mlir",
    ],
)
def test_full_disk_leaves_the_old_file(cpu, tmp_path, options):
    *options, name = options.split()
    path = tmp_path / name
    path.write_bytes(b"precious")
    message = cpu.refuse(CLEAN.model, *options, path, limits={resource.RLIMIT_FSIZE: 40})
    assert f"cannot write '{path}'" in message
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"precious"
