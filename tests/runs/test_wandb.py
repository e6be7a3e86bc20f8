import json

import pytest

import tutee
from tests.support import pretrain, tiny
from tutee.runs.loggers import read_metrics


@pytest.mark.heavy
def test_an_offline_run_holds_the_metrics_and_keeps_its_id_on_resume(images, tmp_path, monkeypatch):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    def interrupt(row):
        if row["step"] == 5:
            raise KeyboardInterrupt

    codes, finish = [], wandb.Run.finish
    monkeypatch.setattr(wandb.Run, "finish", lambda self, code=0: codes.append(code) or finish(self, code))
    run, settings = tmp_path / "run", tiny("byol", {"checkpoint.every": 4})
    with pytest.raises(KeyboardInterrupt):
        pretrain(images, run, settings, wandb="trial", callback=interrupt)
    pretrain(images, run, settings, wandb="trial")
    assert codes == [1, 0]
    wandb.teardown()
    files = list(run.glob("wandb/offline-run-*/run-*.wandb"))
    assert len({file.name for file in files}) == 1
    assert list(run.glob("wandb/*/files/media/images/views*.png"))
    stored = b"".join(file.read_bytes() for file in files)
    assert b"trial" in stored
    assert all(json.dumps(row["loss"]).encode()[:12] in stored for row in read_metrics(run / "metrics.jsonl"))


def test_a_missing_package_is_said_before_any_work(images, tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name, package=None: None)
    with pytest.raises(tutee.InputError, match="pip install wandb"):
        pretrain(images, tmp_path / "run", tiny("byol"), wandb="trial")
    assert not (tmp_path / "run").exists()
