"""The warning about a learning rate that was meant for another optimiser."""

import pytest

from tests.data.catalogue.support import CASES
from tutee.cli.main import run


@pytest.mark.parametrize(
    "arguments",
    ["--method byol --lr 4.8 --batch-size 16", "--recipe byol-resnet50 --set optimizer.name=adamw --batch-size 16"],
)
def test_a_rate_for_lars_is_called_absurd_for_adamw(arguments, capsys):
    options = f"{arguments} --backbone test_vit --image-size 32 --dry-run".split()
    assert run(["pretrain", str(CASES / "r_lars_rate_with_adamw/data"), *options]) == 0
    assert "far too high for AdamW. That is a rate for LARS" in " ".join("".join(capsys.readouterr()).split())
