"""How the planner's forecasts are judged."""

from bench import plans


def test_every_sharding_and_dispatcher_is_run():
    assert len(set(plans.list_plans())) == 3 * 4 * 4


def test_errors_are_relative_to_the_measurement():
    def cell(predicted, counted):
        return plans.Cell("deepseek-v3", "ep=8, tp=1", "local", 8, predicted, 100, 64, counted)

    table = plans.render([cell(90, 64), cell(105, 64), cell(150, 65)])
    assert "| deepseek-v3 | 3 | 10.0% | 50.0% | 2 |" in table


def test_loss_is_that_of_the_sharding_with_the_best_forecast():
    def cell(ep, tokens, predicted, measured):
        return plans.Cell("deepseek-v3", f"ep={ep}", "local", tokens, predicted, measured, 0, 0)

    cells = [cell(8, 1, 20, 30), cell(1, 1, 22, 25), cell(8, 256, 90, 95), cell(1, 256, 99, 96)]
    assert "| deepseek-v3 | 2 | 10.0% | 20.0% |" in plans.render_losses(cells)


def test_slowest_rank_is_compared_with_the_busiest(tmp_path, monkeypatch):
    monkeypatch.setattr(plans, "list_plans", lambda _: [("deepseek-v3", "tp=1,ep=8", "all-to-all")])
    forecast = {"compute_us": 28, "mean_compute_us": 24, "fixed_bytes": 5, "row_bytes": 2}
    run = {"tokens": 1, "dispatcher": "all-to-all", "forecast": forecast}
    run |= {"traffic": {"rows": 3, "bytes": 11}, "rank_times": {"slowest_us": 30}}

    def report_on_config(moe_run, config, options, subject):
        assert "--time-ranks" in options
        assert "--solo" not in options
        return {"sharding": {"ep": 8, "tp": 1}, "runs": [run]}

    monkeypatch.setattr(plans, "report_on_config", report_on_config)
    cells = plans.measure(tmp_path, tmp_path / "plans.json")
    assert cells == [plans.Cell("deepseek-v3", "ep=8, tp=1", "all-to-all", 1, 28, 30, 11, 11)]
