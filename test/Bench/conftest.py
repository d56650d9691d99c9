"""Fixtures that several of the benchmark's tests use."""

import sys
from unittest.mock import Mock

import pytest

import bench
from bench import needs
from bench.suites import SUITES
from samples import ok


@pytest.fixture
def runner(monkeypatch):
    """bench.runner for the smoke suite, with stand-ins for all that needs torch or a GPU."""
    [shape], counts = SUITES["smoke"].shapes, SUITES["smoke"].tokens
    kind = {"shape": shape.name, "format": "bf16", "routing": "uniform"}
    cells = [{**kind, "tokens": count, "turns": 1, "contenders": {}} for count in counts]
    modules = {
        "survey": Mock(survey=lambda run, jobs: {"device": "A GPU", "cells": cells}, cells=cells),
        "ours": Mock(measure=lambda _, jobs: [dict.fromkeys(j.tokens, ok(1)) for j in jobs]),
        "tuning": Mock(measure=lambda name, cells: [ok(2) for _ in cells]),
        "precompile": Mock(precompile=lambda names, jobs: ["compiling", "compiled"]),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, f"bench.{name}", module)
        monkeypatch.setattr(bench, name, module, raising=False)
    monkeypatch.setattr(needs, "find_missing", {"flashinfer": "no DSL"}.get)
    from bench import runner

    yield runner
    del sys.modules["bench.runner"], bench.runner, sys.modules["bench.workers"], bench.workers
