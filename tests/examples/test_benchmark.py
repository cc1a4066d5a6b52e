"""A mistake on the benchmark's command line must not cost GPU time, or mislabel a figure."""

import runpy
from pathlib import Path

import pytest

BENCHMARK = Path(__file__).parents[2] / "scripts" / "benchmark"


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARK)
    return runpy.run_path(str(BENCHMARK / "run.py"))


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ("raged:ours:2", "the workloads of ours are ragged, reason, hybrid"),
        ("memory:trl:2", "the workloads of trl are ragged, reason, sums, hundreds, long\n"),
        ("ragged:our:2", "the contenders are ours, "),
        ("ragged:ours", "is not WORKLOAD:CONTENDER:STEPS"),
        ("ragged:ours:x", "is not WORKLOAD:CONTENDER:STEPS"),
        ("ragged:ours:1", "a run needs 2 steps"),
    ],
)
def test_a_bad_run_is_refused_before_any_starts(benchmark, run, message, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["run.py", "--scratch", str(tmp_path), *benchmark["DEFAULT_RUNS"], run])
    with pytest.raises(SystemExit, match="2"):
        benchmark["main"]()
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_tiny_model_never_stands_in_for_the_full_one(benchmark, tmp_path):
    for shape in ("tiny", "1.5B"):
        (tmp_path / shape).mkdir()
        (tmp_path / shape / "config.json").write_text(shape)
    models = [benchmark["prepare"]("ragged", tmp_path, tmp_path, tiny)[0] for tiny in (True, False)]
    assert [(model / "config.json").read_text() for model in models] == ["tiny", "1.5B"]


def test_caches_are_warm_only_after_a_run_that_took_a_step(benchmark, tmp_path):
    def caches_of(code):
        return benchmark["measure"](["-c", code], tmp_path, tmp_path / "caches", steps=1, timeout=30)["caches"]

    one_step = f"print('{{\"time/step\": 1}}', file=open({str(tmp_path / 'logging.jsonl')!r}, 'w'), flush=True)"
    assert [caches_of(code) for code in ("exit(1)", one_step, one_step)] == ["cold", "cold", "warm"]


def test_a_step_without_a_rollout_has_no_time_for_one_and_keeps_its_reward(benchmark):
    steps = [{"reward": 0.0}, {}, {"reward": 0.5, "time/rollout": 3}, {}]
    assert benchmark["accuracies"](steps) == [0, 0, 0.5, 0.5]
    assert [benchmark["steady"]({"steps": steps}, name) for name in ("reward", "time/rollout")] == [0.5, 1]
