"""What a method may ask of a backbone, and the adaptor that serves any timm model as one stage."""

import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from tutee.nets.layers.norms import evaluating
from tutee.nets.stage import Context, Flow, Network, Stage

Size = tuple[int, int]


def grid_of(stream: str) -> str:
    """The entry that carries a stream's (rows, h, w, width) patch features."""
    return f"_grid.{stream}"


class Pool(Stage):
    """The last stage of a backbone: `pool(chain, x)` gives the pooled feature and the grid."""

    def __init__(
        self,
        name: str,
        parts: Mapping[str, nn.Module],
        pool: Callable[[list[Any], Tensor], tuple[Tensor, Tensor]],
        grid: bool,
    ) -> None:
        super().__init__(name, parts)
        self.pool = pool
        self.grid = grid

    def compute(self, x: Tensor, /, *args: Any) -> Any:
        return self.pool(self.chain, x)

    def run(self, stream: str, flow: Flow) -> Flow:
        pooled, grid = self.compute(flow[stream])
        if self.grid:
            return {stream: pooled, grid_of(stream): grid}
        return {stream: pooled}


def _whole_model(chain: list[Any], x: Tensor) -> tuple[Tensor, Tensor]:
    (model,) = chain
    features = model.forward_features(x)
    pooled = model.forward_head(features)
    if isinstance(features, Tensor) and features.ndim == 4 and getattr(model, "output_fmt", "NCHW") != "NHWC":
        features = features.permute(0, 2, 3, 1)
    elif isinstance(features, Tensor) and features.ndim == 3 and (patch := patch_size(model)):
        height = x.shape[2] // patch[0]
        width = x.shape[3] // patch[1]
        if features.shape[1] >= height * width:
            features = features[:, -height * width :].unflatten(1, (height, width))
    return pooled, features


def patch_size(model: Any) -> Size | None:
    size = getattr(getattr(model, "patch_embed", None), "patch_size", None)
    if isinstance(size, int):
        return size, size
    return size and (size[0], size[1])


class Adaptor:
    """Cuts one family of timm models into stages. This base class takes any model, whole."""

    family: ClassVar[str] = "other"
    channels_first: ClassVar[bool] = False
    """Whether features pass between its stages as (rows, width, h, w)."""

    def __init__(self, model: Any, size: Size, *, fast: bool = True, prefix: str = "backbone") -> None:
        self.model = model
        self.size = size
        self.fast = fast
        self.prefix = prefix

    @classmethod
    def accepts(cls, model: Any) -> bool:
        return True

    @classmethod
    def size_args(cls, model: Any, size: Size) -> dict[str, Any]:
        """The timm arguments that make the model take this size and, where it can, smaller crops."""
        if hasattr(model, "dynamic_img_size"):
            return {"img_size": size, "dynamic_img_size": True}
        return {"img_size": size} if model.pretrained_cfg.get("fixed_input_size") else {}

    @classmethod
    def multiple(cls, model: Any) -> Size:
        """What the sides of an input must be multiples of."""
        tiled = hasattr(getattr(model, "patch_embed", None), "grid_size")
        return (patch_size(model) if tiled else None) or (1, 1)

    @classmethod
    def size_step(cls, model: Any) -> int:
        """The pixels that one more row of features takes: a patch, or the stride of a convolutional network."""
        patch = max(cls.multiple(model))
        return patch if patch >= 8 or cls.family in ("vit", "eva") else 32

    @property
    def width(self) -> int:
        """Channels of the pooled feature."""
        return getattr(self.model, "head_hidden_size", self.model.num_features)

    def stages(self, grid: bool = False) -> list[Stage]:
        """Return the stages that turn normalised images into (rows, width) features.

        With `grid` they also give the patch features, in the entry `grid_of(stream)`.
        """
        return [Pool(self.prefix, {self.prefix: self.model}, _whole_model, grid)]

    def level_ends(self) -> list[str]:
        """Return the names of the stages that end the two finer scales, whose outputs a dense head also reads."""
        return self._last_of_each_level()[-3:-1]

    def pooled_depths(self) -> tuple[str, ...]:
        """Return the names of the stages whose mean features a head may read beside the pooled one."""
        return tuple(self._last_of_each_level()[-4:-1])

    def _last_of_each_level(self) -> list[str]:
        last_of_level = {}
        for stage in self.stages():
            level = re.search(r"\.(layer|layers\.|stages\.)\d+", stage.name)
            if level:
                last_of_level[level[0]] = stage.name
        return list(last_of_level.values())

    def as_grid(self, x: Tensor) -> Tensor:
        """Return the output of one of the `level_ends` stages as (rows, h, w, width)."""
        return x.permute(0, 2, 3, 1) if self.channels_first else x

    def network(self, **heads: nn.Module) -> Network:
        """The backbone's pooled feature, followed by these heads in order."""
        return Network([*self.stages(), *(Stage(name, {name: head}) for name, head in heads.items())])

    @torch.no_grad()
    def grid_shape(self, channels: int) -> tuple[int, int, int] | None:
        """Height, width and channels of the patch features; None if the model has no grid of them."""
        context = Context(0, 0, np.arange(1), torch.device("cpu"))
        with evaluating(self.model):
            grid = Network(self.stages(grid=True))({"x": torch.zeros(1, channels, *self.size)}, context)[grid_of("x")]
        if isinstance(grid, Tensor) and grid.ndim == 4:
            return grid.shape[1], grid.shape[2], grid.shape[3]
        return None

    def parts(self, *paths: str) -> dict[str, nn.Module]:
        return {f"{self.prefix}.{path}": self.model.get_submodule(path) for path in paths}

    def stage(self, path: str, kind: type[Stage] = Stage) -> Stage:
        return kind(f"{self.prefix}.{path}", self.parts(path))

    def each(self, path: str) -> list[Stage]:
        """One stage for each child of a submodule."""
        return [self.stage(f"{path}.{name}") for name, _ in self.model.get_submodule(path).named_children()]
