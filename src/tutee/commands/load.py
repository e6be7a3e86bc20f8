"""A trained backbone ready to use: `tutee.load`."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tutee.arguments import checking_arguments
from tutee.config.settings import Settings
from tutee.config.tables import validate
from tutee.config.timeline import Timeline
from tutee.data.images.depth import check_depth
from tutee.data.images.picture import Picture
from tutee.data.images.pixels import as_picture, to_unit
from tutee.evaluation.predictors import classifier, segmenter
from tutee.evaluation.segmenter import Segmenter
from tutee.methods import METHODS
from tutee.methods.base import Method
from tutee.model_io.fitted_folder import no_head, read_head
from tutee.model_io.kept_copy import open_copy
from tutee.model_io.locate import open_pretrained
from tutee.model_io.pretrained import Pretrained
from tutee.nets.backbones.families import adaptor_for
from tutee.runs.folder import RunFolder
from tutee.system.errors import InputError
from tutee.system.tensor_files import load_checked


class Model(nn.Module):
    """A backbone with its preprocessing. Calling it on a (N, C, H, W) batch gives (N, num_features).

    It also has the functions that its run's method names in `inference`.
    """

    def __init__(self, source: Pretrained, run: RunFolder, own_method: type[Method[Any]] | None = None) -> None:
        super().__init__()
        self.backbone: nn.Module = source.create_for_any_size()
        """The timm model."""
        self.num_features: int = adaptor_for(self.backbone)(self.backbone, source.preprocessing.size).width
        self._preprocessing, self._name, self._run = source.preprocessing, source.name, run
        self._method: Method[Any] | None = None
        self._known_methods = METHODS | ({own_method.name: own_method} if own_method else {})
        self._trained_by: str | None = None
        self._head = read_head(source.name)
        if head := self._head:
            dense = head.task.name == "segmentation"
            self._predictor = (
                segmenter(self.backbone, source.preprocessing, head, fast=False)
                if dense
                else classifier(self.backbone, head)
            )
        if run.decoder.is_file():
            self._restore_method(source, run)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(images)

    def preprocess(self, image: Any) -> Tensor:
        """A path, Pillow image, (H, W, C) array or (C, H, W) tensor as the (C, H, W) input of this model."""
        return self._input(self._picture(image))

    def _picture(self, image: Any) -> Picture:
        reading = self._preprocessing.pixel_format
        picture = as_picture(image, reading)
        remedy = "scale it to the depth that the model knows, or give it to a command with data.range"
        for notice in check_depth([reading.samples(picture)], reading, self._name, remedy):
            warnings.warn(notice, stacklevel=3)
        return picture

    def _input(self, picture: Picture) -> Tensor:
        crop = torch.from_numpy(self._preprocessing.crop(picture).copy())
        return self._preprocessing.normalise(to_unit(crop[None]))[0]

    @torch.no_grad()
    def predict(self, image: Any) -> Any:
        """A fitted run's answer for one image, given as for `preprocess`.

        Returns:
            From a classifier: "prediction", "confidence", and "probabilities" by class. From a segmenter: an array of
            the image's height and width, with the values or the colours of the training masks.
        """
        if self._head is None:
            raise no_head(self._name)
        task, predictor = self._head.task, self._predictor
        picture = self._picture(image)
        if isinstance(predictor, Segmenter) and task.code:
            crops = torch.from_numpy(predictor.windows.crops(picture, self._preprocessing))
            return task.code.values_of(predictor.segment(crops, picture.size)[0])
        if task.tile and any(side > 2 * tile for side, tile in zip(picture.size, task.tile, strict=True)):
            raise InputError(
                f"{self._name} classifies tiles of {task.tile[0]}x{task.tile[1]}; give one, or use tutee.predict"
            )
        chances = predictor(self._input(picture)[None].to(next(self.parameters())))[0].float().softmax(0)
        return {
            "prediction": task.classes[int(chances.argmax())],
            "confidence": float(chances.max()),
            "probabilities": dict(zip(task.classes, chances.tolist(), strict=True)),
        }

    def _restore_method(self, source: Pretrained, run: RunFolder) -> None:
        settings = validate(Settings, run.read_settings())
        self._trained_by = settings.method["name"]
        if (method_type := self._known_methods.get(settings.method["name"])) is None:
            return
        options = method_type.options_from(settings.method)
        teacher = open_copy(run.teacher_copy) if run.teacher_copy.is_dir() else None
        adaptor = adaptor_for(self.backbone)(self.backbone, settings.views.size)
        with torch.random.fork_rng(devices=[]):
            method = method_type(options, settings, Timeline(1, 1), adaptor, teacher)
        source.load_into(self.backbone)  # A method may initialise the backbone as it builds.
        kept, heads = load_checked(run.decoder, run.remedy).tensors, method.student.heads()
        for stage in heads:
            stage.load_state_dict({name: kept[name] for name in stage.state_dict()})
        method.state = {name: kept[f"method.{name}"] for name in method.state}
        self._decoder = heads[0] if len(heads) == 1 else nn.ModuleList(heads)  # Registered, so that `to` moves them.
        self._method = method

    def __getattr__(self, name: str) -> Any:
        known = self.__dict__.get("_known_methods", {})
        if offering := [method.name for method in known.values() if name in method.inference]:
            return functools.partial(self._infer, name, offering[0])
        if self.__dict__.get("_trained_by") not in (None, *known) and not name.startswith("_") and name != "backbone":
            raise AttributeError(
                f"the model has no '{name}'; for the functions of {self._trained_by}, give its class: "
                "tutee.load(run, method=...)"
            )
        return super().__getattr__(name)

    def _infer(self, name: str, offered_by: str, /, *arguments: Any, **named: Any) -> Any:
        if self._method is None and self._run.started and self._run.read_settings()["method"]["name"] == offered_by:
            raise InputError(f"{self._run.decoder} is missing; {self._run.remedy}")
        if self._method is None or name not in self._method.inference:
            raise InputError(f"{self._name} cannot {name}: only a run of --method {offered_by} keeps a decoder for it")
        function: Callable[..., Any] = getattr(self._method, name)
        self._method.student.eval()
        try:
            return function(*arguments, **named)
        finally:
            self.train(self.training)


@checking_arguments
def load(
    model: str | os.PathLike[str], *, method: type[Method[Any]] | None = None, backbone: str | None = None
) -> Model:
    """A run, a timm name, a Hugging Face id, a model folder or a checkpoint file as an `nn.Module` in evaluation mode.

    Args:
        model: What to load.
        method: The class of your own method, if the model should have the functions that it names in `inference`.
        backbone: The timm architecture of a checkpoint file whose shapes do not settle it.
    """
    if method is not None and not (isinstance(method, type) and issubclass(method, Method)):
        raise InputError(f"method must be a subclass of tutee.Method, not {method!r}")
    source = open_pretrained(model, {"name": backbone} if backbone else {})
    for notice in source.notices:
        warnings.warn(notice, stacklevel=2)
    return Model(source, RunFolder.behind(model), method)
