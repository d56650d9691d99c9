"""Ratios, tables and the chart."""

from xml.etree import ElementTree

import pytest

from bench import chart, scores, tables
from bench.errors import BenchError
from samples import make_comparison, make_results, make_run, ok


def test_ratio_is_to_the_fastest_peer_that_is_right():
    assert [scores.find_ratio(cell) for cell in make_comparison()["cells"]] == [2, 0.8, None]


def test_our_wrong_output_has_no_ratio():
    results = make_results({1: {"ours": {**ok(1), "status": "wrong"}, "vllm": ok(2)}})
    assert scores.summarize(results["cells"]) is None


def test_table_shows_losses_gaps_and_problems():
    text = tables.render(make_comparison())
    assert "| Shape | Tokens | Floor | ours | vllm | grouped_mm | Ratio |" in text
    assert "| tiny | 1 | 5.0 | 10.0 | 20.0 | 30.0 | 2.00 |" in text
    assert "| tiny | 16 | 5.0 | 125 | wrong | 100 | **0.80** |" in text
    assert "| tiny | 128 | 5.0 | 400 | not run | not run |  |" in text
    assert "Geometric mean 1.265, minimum 0.800 (tiny, T = 16)" in text
    assert "1 of 2. Cells without a ratio, which these leave out: 1." in text
    assert "- vllm, tiny: wrong: relative error 5.0e-01 (T = 16)" in text


@pytest.mark.parametrize("peers", [{}, {"vllm": ok(9)}])
def test_schedules_are_compared(peers):
    runs = [make_run(1, 8, "rows=8"), make_run(1, 12, "rows=16", passed=False)]
    text = tables.render(make_results({1: {"ours": {**ok(8), "runs": runs}, **peers}}))
    assert "| tiny | 1 | 8.0 | 5.0 | 3.0e-03 | 6.0 + 2.0 | rows=8 |" in text
    assert "| tiny | 1 | 12.0 | 5.0 | wrong | 9.0 + 3.0 | rows=16 |" in text


def test_skew_shows_the_frequencies_reached():
    results = make_comparison()
    for entry in results["suites"] + results["cells"]:
        entry["routing"] = "zipf"
    results["skew"]["tiny"] = {"target": [0.6, 0.4], "reached": [0.55, 0.45]}
    assert "| tiny | 55.0, 45.0 | 60.0, 40.0 | 5.0% |" in tables.render(results)


def test_chart_has_a_bar_for_each_ratio():
    results = make_comparison()
    svg = ElementTree.fromstring(chart.render(results, results["suites"][0]))
    _, win, loss = svg.findall("{*}rect")
    assert float(win.get("height")) / float(loss.get("height")) == pytest.approx(2 / 0.8, 0.01)
    assert win.get("fill") != loss.get("fill")
    assert {"2.00", "0.80", "n/a", "tiny"} <= {text.text for text in svg.findall("{*}text")}


def test_chart_needs_a_peer():
    results = make_results({1: {"ours": ok(1)}})
    with pytest.raises(BenchError, match="both our time and a peer's"):
        chart.render(results, results["suites"][0])
