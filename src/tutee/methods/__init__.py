"""One file for each method."""

from typing import Any

from tutee.methods.base import Method
from tutee.methods.byol import Byol
from tutee.methods.dino import Dino

METHODS: dict[str, type[Method[Any]]] = {method.name: method for method in (Dino, Byol)}
