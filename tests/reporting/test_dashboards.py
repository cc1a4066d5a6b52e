import json
import os
import select
import signal
import socket
import sys
from pathlib import Path

import pytest

from tests.reporting.runs import python, read_lines, reporter

ROOT = Path(__file__).parents[2]


def curves(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def test_tensorboard_reads_our_events_during_the_run(tmp_path):
    run = reporter(tmp_path, report_to=("tensorboard",))
    run.step(1, {"rewards/Format/mean": 0.5})
    run.step(2, {"rewards/Format/mean": 0.75})
    run.evaluation(2, {"reward": 0.25})

    found = curves(tmp_path / "runs")
    assert found.keys() == {"train/rewards_Format_mean", "train/train_speed(s_it)", "eval/reward"}
    assert found["train/rewards_Format_mean"] == [(1, 0.5), (2, 0.75)]
    assert found["eval/reward"] == [(2, 0.25)]


def test_tensorboard_forgets_the_steps_that_a_resumed_run_repeats(tmp_path):
    for launch, first_step in enumerate([0, 2]):
        run = reporter(tmp_path, first_step=first_step, report_to=("tensorboard",), tensorboard_dir=str(tmp_path / "t"))
        for step in range(first_step + 1, 5):
            run.step(step, {"loss": launch})

    assert curves(tmp_path / "t")["train/loss"] == [(1, 0), (2, 0), (3, 1), (4, 1)]


def test_dashboards_that_cannot_start_cost_a_warning_each(tmp_path, monkeypatch, warnings):
    (tmp_path / "runs").touch()
    monkeypatch.setitem(sys.modules, "wandb", None)

    with reporter(tmp_path, report_to=("tensorboard", "wandb")) as run:
        run.step(1, {"loss": 1})

    tensorboard, wandb = warnings()
    assert "TensorBoard" in tensorboard and "File exists" in tensorboard
    assert "wandb" in wandb and "ModuleNotFoundError" in wandb
    assert read_lines(tmp_path / "logging.jsonl")[0]["loss"] == 1


@pytest.fixture
def wandb_env(tmp_path):
    """An environment without a login, whose wandb server is a local socket that nothing may connect to."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(ROOT),
            "HOME": str(tmp_path / "home"),
            "WANDB_BASE_URL": f"http://127.0.0.1:{server.getsockname()[1]}",
        }
        assert not select.select([server], [], [], 0)[0]


START_WANDB = """
        import pathlib
        from tests.reporting.runs import reporter, sample
        run = reporter(pathlib.Path.cwd(), report_to=("wandb",), wandb_project="sums", log_completions=True)
"""


def wandb_records(path):
    """The records of a transaction log that fits one block: a header, then each with its checksum, size and kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset = path.read_bytes(), 7
    while offset < len(data):
        size = int.from_bytes(data[offset + 4 : offset + 6], "little")
        yield Record.FromString(data[offset + 7 : offset + 7 + size])
        offset += 7 + size


@pytest.mark.slow
@pytest.mark.parametrize("mode", [{"WANDB_MODE": "offline"}, {}], ids=["offline", "not logged in"])
def test_wandb_offline(tmp_path, wandb_env, mode):
    script = """
        run.completions(1, [sample("4"), sample("5", rewards=[float("nan")])], ["Accuracy"])
        run.step(1, {"rewards/Accuracy/mean": 0.5})
        run.evaluation(1, {"reward": 0.25})
        run.close({"best_metric": 0.25})
        import wandb
        print(wandb.env.error_reporting_enabled())
    """
    result = python(START_WANDB + script, cwd=tmp_path, env=wandb_env | mode)

    assert (result.returncode, result.stdout) == (0, "False\n"), result.stderr
    assert "goes on without" not in result.stderr
    assert ("not logged in" in result.stderr) == (not mode)
    (folder,) = (tmp_path / "wandb").glob("offline-run-*")
    records = list(wandb_records(next(folder.glob("*.wandb"))))
    assert {record.run.project for record in records if record.HasField("run")} == {"sums"}
    history = [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in r.history.item} for r in records]
    assert any(row.items() >= {"step": 1, "train/rewards_Accuracy_mean": 0.5}.items() for row in history)
    assert any(row.items() >= {"step": 1, "eval/reward": 0.25}.items() for row in history)
    table = json.loads(next(folder.rglob("completions*.table.json")).read_text())
    columns = dict(zip(table["columns"], zip(*table["data"], strict=True), strict=True))
    assert (columns["completion"], columns["Accuracy"]) == (("4", "5"), (1, None))


@pytest.mark.slow
def test_wandb_takes_cells_of_any_shape(tmp_path, wandb_env):
    infos = [{"turns": [{}, {"action": None}]}, {"turns": [{"seed": 0}, {"action": "up"}]}]
    script = f"""
        from dataclasses import replace
        from swift_rl.records import Trajectory
        samples = [sample(), sample()]
        for each, infos in zip(samples, {infos}):
            each.completion = replace(each.completion, trajectory=Trajectory((), infos=infos))
        run.completions(1, samples, ["Accuracy"])
        run.close({{}})
    """
    result = python(START_WANDB + script, cwd=tmp_path, env=wandb_env | {"WANDB_MODE": "offline"})

    assert result.returncode == 0 and "goes on without" not in result.stderr, result.stderr
    table = json.loads(next(tmp_path.rglob("completions*.table.json")).read_text())
    assert [row[table["columns"].index("rollout_infos")] for row in table["data"]] == infos


@pytest.mark.slow
def test_the_run_outlives_wandbs_service(tmp_path, wandb_env):
    script = """
        import psutil
        (service,) = psutil.Process().children()
        service.kill()
        service.wait()
        for step in range(1, 4):
            run.completions(step, [sample()], ["Accuracy"])
            run.step(step, {"loss": step})
        run.close({})
    """
    result = python(START_WANDB + script, cwd=tmp_path, env=wandb_env | {"WANDB_MODE": "offline"})

    assert result.returncode == 0, result.stderr
    assert result.stderr.count("goes on without logging to wandb") == 1
    assert [line.get("loss") for line in read_lines(tmp_path / "logging.jsonl")] == [1, 2, 3, None]


@pytest.mark.slow
def test_a_stalled_wandb_holds_up_neither_the_run_nor_its_exit(tmp_path, wandb_env):
    script = """
        import psutil
        from swift_rl.reporting import dashboards
        dashboards._WANDB_TIMEOUT = 1
        (service,) = psutil.Process().children()
        pathlib.Path("service.pid").write_text(str(service.pid))
        service.suspend()
        for step in range(1, 9):  # enough to fill the socket
            run.step(step, {f"metric_{index}": 0.5 for index in range(5000)})
        run.close({})
    """
    try:
        with (tmp_path / "output").open("w") as output:
            env = wandb_env | {"WANDB_MODE": "offline"}
            result = python(START_WANDB + script, cwd=tmp_path, env=env, stdout=output, stderr=output, timeout=60)
    finally:
        os.kill(int((tmp_path / "service.pid").read_text()), signal.SIGKILL)

    assert result.returncode == 0
    assert (tmp_path / "output").read_text().count("wandb, which failed: TimeoutError") == 1
    assert len(read_lines(tmp_path / "logging.jsonl")) == 9
