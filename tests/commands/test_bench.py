import json

import pytest

from tests.support import flags, pretrain, tiny
from tutee.cli.main import run
from tutee.commands import bench
from tutee.runs.loggers import read_metrics

PHASES = {"data", "copy", "teacher", "student", "loss", "backward", "optimiser", "ema", "communication"}


def lanes(path):
    events = [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]
    return {rank: {event["name"] for event in events if event["pid"] == rank} for rank in {e["pid"] for e in events}}


def test_bench_prints_one_object_and_writes_a_trace(images, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(bench, "_SECONDS", 0.1)
    assert run(["bench", str(images), "--json", "--trace", str(tmp_path / "t.json"), *flags(tiny("dino"))]) == 0
    result = json.loads(capsys.readouterr().out)
    assert all(
        result[name] > 0 for name in ("input_cpu_ms_per_image", "step_images_per_s", "images_per_s", "peak_memory_mb")
    )
    assert lanes(tmp_path / "t.json") == {0: PHASES} == {0: set(result["phases_ms"])}
    assert run(["bench", "--steps", "1", *flags(tiny("mae"))]) == 0
    assert "Together" in capsys.readouterr().out


@pytest.mark.heavy
def test_a_profiled_run_has_a_lane_for_each_rank(two_ranks, images, tmp_path):
    two_ranks(pretrain, images, tmp_path, tiny("byol", {"monitor.profile": 2, "runtime.schedule": "tspipe"}))
    found = lanes(tmp_path / "trace.json")
    assert (set(found), found[0] | found[1]) == ({0, 1}, PHASES)
    assert "loss" not in found[0]
    assert {"student_ms", "backward_ms"} <= read_metrics(tmp_path / "metrics.jsonl")[-1].keys()
