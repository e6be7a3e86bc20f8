import pytest

from tutee.config.tables import from_options, parse_assignments, read_toml
from tutee.system import urls
from tutee.system.errors import InputError
from tutee.training.request import TrainingRequest


def test_layers_override_in_order(tmp_path):
    (tmp_path / "a.toml").write_text("[train]\nsteps = 5\nseed = 1\n[optimizer]\nlr = 1.0\neps = 0.5")
    given = TrainingRequest.of(
        recipe="dino-vit-small", config=tmp_path / "a.toml", lr=2.0, seed=2, settings={"train.seed": 3}
    ).given.table
    assert given["train"] == {"steps": 5, "seed": 3, "batch_size": 512}
    assert (given["optimizer"]["lr"], given["optimizer"]["eps"], given["optimizer"]["clip"]) == (2.0, 0.5, 3.0)


def test_assignments_take_toml_or_text():
    parsed = parse_assignments(["a.b=1e-3", "a.c=[1, 2]", "a.d=lars", "a.e=False", "a.f = 192x256"])
    assert parsed == {"a.b": 1e-3, "a.c": [1, 2], "a.d": "lars", "a.e": False, "a.f": "192x256"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_config_opens_as_editors_save_it(tmp_path, encoding, newline):
    (tmp_path / "a.toml").write_bytes(newline.join(["[data]", 'train = "Größen/été"', ""]).encode(encoding))
    assert read_toml(tmp_path / "a.toml") == {"data": {"train": "Größen/été"}}


def test_each_address_keeps_its_own_secret_and_no_setting_holds_one(monkeypatch):
    monkeypatch.setattr(urls, "SECRETS", {})
    start = "http://127.0.0.1/s-"
    options = {"data": start + "{0..2}.tar?sig=a", "val": start + "{3..3}.tar?sig=b"}
    others = {name: f"{start}{name}?sig=c" for name in ("labels", "exclude", "init", "teacher", "baseline")}
    assert "sig" not in str(from_options(options | others))
    assert [urls.with_secrets(f"{start}{n}.tar").partition("?")[2] for n in (2, 3, 4)] == ["sig=a", "sig=b", ""]
    with pytest.raises(InputError, match="take no password"):
        from_options({"data": "s3://key:secret@bucket/s.tar"})
