"""What the figures of `moe_mlir.charts` hold."""

import importlib
import json
import sys

import numpy as np
import pytest

from described import make_example
from harness import FIXTURES
from moe_mlir import MoeError
from moe_mlir.charts import draw_balance, draw_loads, draw_plans

#: Of 24 experts in 6 groups. The layers have a gap, and their names sort otherwise than they do.
LOADS = {layer: [(7 * e + layer) % 24 for e in range(23)] + [20 * layer] for layer in (2, 3, 10)}


def write_loads(folder, layer, loads):
    (folder / f"loads-{layer}.json").write_text(json.dumps({"version": 1, "loads": loads}))


def divide_by_mean(rows):
    return np.array(rows) / np.mean(rows, axis=1, keepdims=True)


def list_row_labels(figure):
    figure.draw_without_rendering()
    return [text for label in figure.axes[0].get_yticklabels() if (text := label.get_text())]


@pytest.fixture
def folder(tmp_path):
    """It is also the model, without weights."""
    config = json.loads((FIXTURES / "deepseek_v3/model/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 11}))
    for layer, loads in LOADS.items():
        write_loads(tmp_path, layer, loads)
    return tmp_path


def balance(moe_run, folder, layer, *flags):
    files = ["--balance", folder / f"loads-{layer}.json", "-o", folder / "placement.json"]
    report = moe_run.report(folder / "config.json", "--layer", layer, *files, *flags)
    return [report["loads"]["ranks"], report["balanced_loads"]["ranks"]]


def test_heat_map(folder):
    figure = draw_loads(folder)
    axes, bar = figure.axes
    np.testing.assert_allclose(axes.images[0].get_array(), divide_by_mean(list(LOADS.values())))
    assert list_row_labels(figure) == ["2", "3", "10"]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("Expert", "Layer")
    assert "expert 23 of layer 10" in axes.get_title()
    assert "mean" in bar.get_ylabel()


def test_layers_without_tokens_or_with_fewer_experts(tmp_path):
    write_loads(tmp_path, 0, [0, 0, 0])
    write_loads(tmp_path, 1, [1, 3])
    assert draw_loads(tmp_path).axes[0].images[0].get_array().tolist() == [
        [1, 1, 1],
        [0.5, 1.5, None],
    ]


def test_bars_are_the_loads_that_moe_run_gives(moe_run, folder):
    figure = draw_balance(folder, folder / "config.json", 10, ranks=4, spare_slots=4, nodes=2)
    heights = [[bar.get_height() for bar in bars] for bars in figure.axes[0].containers]
    assert heights == balance(moe_run, folder, 10, "--ranks=4", "--spare-slots=4", "--nodes=2")
    assert heights != balance(moe_run, folder, 10, "--ranks=4", "--spare-slots=4")
    assert max(heights[1]) < max(heights[0])


def test_maps_are_the_loads_that_moe_run_gives(moe_run, folder):
    figure = draw_balance(folder, folder, ranks=4)
    pairs = np.array([balance(moe_run, folder, layer, "--ranks=4") for layer in LOADS])
    for side in range(2):
        ratios = divide_by_mean(pairs[:, side])
        np.testing.assert_allclose(figure.axes[side].images[0].get_array(), ratios)
        np.testing.assert_allclose(figure.axes[2].lines[side].get_xdata(), ratios.max(axis=1))
    assert list_row_labels(figure) == ["2", "3", "10"]


def test_described_family(tmp_path):
    case, families = make_example(tmp_path)
    num_experts = json.loads((case.model / "config.json").read_text())["expert_count"]
    write_loads(tmp_path, case.layer, [2] * num_experts)
    figure = draw_balance(tmp_path, case.model, ranks=2, families=families)
    assert [bar.get_height() for bar in figure.axes[0].patches] == [num_experts] * 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is no JSON"),
        ('{"version": 2, "loads": [1]}', "has version 2"),
        ('{"version": 1, "loads": [1, -1]}', "a count for each expert"),
        ('{"version": 1, "loads": []}', "a count for each expert"),
        ("[1, 2]", "a count for each expert"),
    ],
)
def test_bad_file(folder, text, message):
    (folder / "loads-3.json").write_text(text)
    with pytest.raises(MoeError, match=rf"loads-3\.json.*{message}"):
        draw_loads(folder)


def test_bad_arguments(folder):
    with pytest.raises(MoeError, match="there is no folder"):
        draw_loads(folder / "missing")
    with pytest.raises(MoeError, match="has no file named loads-<layer>"):
        draw_loads(FIXTURES)
    with pytest.raises(MoeError, match=r"layers \[2, 3, 10\], and not of 4"):
        draw_balance(folder, folder, 4, ranks=4)
    with pytest.raises(MoeError, match="there is no folder or file"):
        draw_balance(folder, folder / "missing", ranks=4)
    write_loads(folder, 3, [1, 2])
    with pytest.raises(MoeError, match="has the loads of 2 experts, but the layer has 24"):
        draw_balance(folder, folder, ranks=4)


def test_plans(moe_run, folder):
    flags = ["--machine=a100", "--tokens=4096,1,64"]
    report = moe_run.report(folder / "config.json", "--ranks=4", "--explain", *flags)
    (chosen,) = (plan for plan in report["plans"] if plan["verdict"] == "chosen")
    absolute, relative = draw_plans(folder, *flags, ranks=4).axes
    assert len(absolute.lines) == 5
    assert absolute.lines[0].get_label().startswith("ep={ep}, tp={tp}, ".format(**chosen))
    points = sorted([f["tokens"], f["modelled_total_us"]] for f in chosen["forecasts"])
    assert absolute.lines[0].get_xydata().tolist() == points
    assert np.min([line.get_ydata() for line in relative.lines], axis=0).tolist() == [1, 1, 1]
    assert draw_plans(folder, ranks=2).axes[0].lines[0].get_xdata()[-1] == 8192
    with pytest.raises(MoeError, match="GB of memory"):
        draw_plans(folder, "--resident-layers=100000000", ranks=2)


def test_without_matplotlib(monkeypatch):
    monkeypatch.delitem(sys.modules, "moe_mlir.charts")
    monkeypatch.setitem(sys.modules, "matplotlib.colors", None)
    with pytest.raises(ImportError, match=r"needs matplotlib; install moe-mlir\[charts\]"):
        importlib.import_module("moe_mlir.charts")
