"""One file for each method."""

from typing import Any

from tutee.methods.base import Method
from tutee.methods.byol import Byol
from tutee.methods.dino import Dino
from tutee.methods.distill import Distill
from tutee.methods.hpm import Hpm
from tutee.methods.inpaint import Inpaint
from tutee.methods.mae import Mae
from tutee.methods.moco import Moco

METHODS: dict[str, type[Method[Any]]] = {
    method.name: method for method in (Dino, Byol, Moco, Mae, Hpm, Inpaint, Distill)
}
