"""A trained backbone ready to use: `tutee.load`."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tutee import tasks
from tutee.config.settings import Settings
from tutee.config.tables import validate
from tutee.config.timeline import Timeline
from tutee.data.images.depth import check_depth
from tutee.data.images.picture import Picture
from tutee.data.images.pixels import as_picture, to_unit
from tutee.methods import METHODS
from tutee.methods.base import Method
from tutee.model_io.fitted_folder import no_head
from tutee.model_io.given_networks import architecture_name, forgetting_weights, model_name
from tutee.model_io.kept_copy import open_copy
from tutee.model_io.locate import open_pretrained
from tutee.model_io.pretrained import Pretrained
from tutee.nets.backbones.families import adaptor_for
from tutee.runs.folder import RunFolder
from tutee.system import messages, migrations
from tutee.system.arguments import PathLike, checking_arguments
from tutee.system.errors import InputError
from tutee.system.tensor_files import load_checked


@contextlib.contextmanager
def _messages_as_warnings() -> Iterator[None]:
    """A loaded model has no terminal and no result to say things in."""
    with messages.recorded() as said:
        yield
    for text in said.texts:
        warnings.warn(text, stacklevel=4)


class Model(nn.Module):
    """A backbone with its preprocessing. Calling it on a (N, C, H, W) batch gives (N, num_features).

    It also has the functions that its run's method names in `inference`.
    """

    def __init__(self, source: Pretrained, run: RunFolder, own_method: type[Method[Any]] | None = None) -> None:
        super().__init__()
        self.backbone: nn.Module = source.create_for_any_size()
        """The timm model."""
        self.num_features: int = adaptor_for(self.backbone)(self.backbone, source.preprocessing.size).width
        self._preprocessing = source.preprocessing
        self._name = source.name
        self._run = run
        self._method: Method[Any] | None = None
        self._known_methods = dict(METHODS)
        if own_method:
            self._known_methods[own_method.name] = own_method
        self._trained_by: str | None = None
        self._task = tasks.fitted_task(source.name)
        if self._task:
            self._predictor = self._task.module(self.backbone, source.preprocessing)
        if run.decoder.is_file():
            self._restore_method(source, run)
        self.eval()

    @property
    def pretrained_cfg(self) -> dict[str, Any]:
        """Its input in timm's terms, by which the verbs know it when it is given to them as a model."""
        own = self._preprocessing
        steps = {name: getattr(own, name) for name in ("mean", "std", "crop_pct", "crop_mode", "interpolation")}
        return steps | {"input_size": (own.pixel_format.channels, *own.size)}

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(images)

    def preprocess(self, image: Any) -> Tensor:
        """A path, Pillow image, (H, W, C) array or (C, H, W) tensor as the (C, H, W) input of this model."""
        crop = torch.from_numpy(self._preprocessing.crop(self._picture(image)).copy())
        return self._preprocessing.normalise(to_unit(crop[None]))[0]

    def _picture(self, image: Any) -> Picture:
        pixel_format = self._preprocessing.pixel_format
        picture = as_picture(image, pixel_format)
        remedy = "scale it to the depth that the model knows, or give it to a command with data.range"
        with _messages_as_warnings():
            check_depth([pixel_format.samples(picture)], pixel_format, self._name, remedy)
        return picture

    @torch.no_grad()
    def predict(self, image: Any) -> Any:
        """A fitted run's answer for one image, given as for `preprocess`.

        Returns:
            From a classifier: "prediction", "confidence", "unfamiliar", and "probabilities" by class. From a
            segmenter: an array of the image's height and width, with the values or the colours of the training masks.
        """
        if self._task is None:
            raise no_head(self._name)
        return self._task.predict_picture(self._predictor, self._picture(image), self._preprocessing)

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
        kept, metadata = load_checked(run.decoder, run.remedy)
        migrations.DECODER.upgrade(metadata, run.decoder, run.remedy)
        heads = method.student.heads()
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
    model: PathLike | nn.Module,
    *,
    method: type[Method] | None = None,  # type: ignore[type-arg]  # pydantic cannot check a subscripted class.
    backbone: str | nn.Module | None = None,
) -> Model:
    """A run, a timm name, a Hugging Face id, a model folder or a checkpoint file as an `nn.Module` in evaluation mode.

    Args:
        model: What to load.
        method: The class of your own method, if the model should have the functions that it names in `inference`.
        backbone: The timm architecture of a checkpoint file whose shapes do not settle it, or the network of
            your own that the model was trained with.
    """
    with _messages_as_warnings(), forgetting_weights():
        name = model_name(model)
        source = open_pretrained(name, {} if backbone is None else {"name": architecture_name(backbone)})
    return Model(source, RunFolder.behind(name), method)
