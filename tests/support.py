"""Tiny data and tiny set-ups, driven through the product's own code."""

import atexit
import contextlib
import functools
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import tutee
from tutee.config.settings import Reading
from tutee.data.catalogue.split import open_images
from tutee.data.preprocess import Preprocessing
from tutee.methods.supervised import Supervised
from tutee.model_io.timm_folder import write_timm_folder
from tutee.nets.backbones.architecture import Architecture
from tutee.nets.backbones.families import fitted
from tutee.parallel.plan import Plan
from tutee.parallel.world import World
from tutee.runs import checkpoints
from tutee.training.build import make_loader
from tutee.training.inputs import open_inputs
from tutee.training.networks import build_method
from tutee.training.request import TrainingRequest
from tutee.training.resolve import resolve
from tutee.training.step import TrainStep

FIXTURES = Path(__file__).parent / "fixtures"
CPU = torch.device("cpu")

VIT = {
    "backbone.name": "vit_mini",
    "backbone.args": {"embed_dim": 16, "depth": 2, "num_heads": 2},
    "backbone.drop_path": 0.3,
}
RESNET = {
    "backbone.name": "resnet_mini",
    "backbone.args": {"channels": [8, 8, 16, 16], "layers": [1, 1, 1, 0], "stem_width": 8, "block_reduce_first": 1},
    "backbone.drop_path": 0.0,
}
MIT = {
    "backbone.name": "mit_b0",
    "backbone.args": {"embed_dims": [8, 8, 16, 16], "depths": [1, 1, 1, 1], "num_heads": [1, 1, 2, 2]},
    "views.size": 64,
}
_DECODER = {"method.decoder_dim": 8, "method.decoder_depth": 2, "method.decoder_heads": 2}
_DISTILL = {"method.hidden_dim": 16, "method.teacher_size": 32, "teacher.model": "convnext"}
_DINOV2 = {
    "method.hidden_dim": 16,
    "method.bottleneck_dim": 8,
    "method.out_dim": 32,
    "method.koleo_group": 4,
    "method.freeze_last_layer_steps": 4,
    "views.local_crops": 2,
    "views.local_size": 8,
    "backbone.args.reg_tokens": 2,
}
_GRAM = {"gram_weight": 2.0, "gram_anchor_step": 1, "gram_from": 4, "gram_ramp_steps": 2, "gram_refresh_every": 1}
EVA = {
    "backbone.name": "vit_small_plus_patch16_dinov3",
    "backbone.args": {"embed_dim": 16, "depth": 2, "num_heads": 2, "patch_size": 4, "init_values": 0.5},
}
_TEACHERS = {
    "vit": Architecture("vit_tiny_patch16_224", {"patch_size": 8, "embed_dim": 24, "depth": 2}),
    "resnet": Architecture(
        "resnet18", {"layers": [1, 1, 1, 1], "channels": [8, 16, 16, 16], "stem_width": 8, "output_stride": 16}
    ),
    "swin": Architecture(
        "swin_tiny_patch4_window7_224", {"embed_dim": 12, "depths": [1, 1, 1], "num_heads": [1, 1, 2], "window_size": 2}
    ),
    "eva": Architecture(EVA["backbone.name"], EVA["backbone.args"]),
    "other": Architecture("test_efficientnet"),
    "convnext": Architecture(
        "convnext_atto", {"dims": [8, 8, 16, 24], "depths": [1, 1, 1, 1], "patch_size": 2, "ls_init_value": 0.5}
    ),
}
_METHODS = {
    "dino": {
        "method.hidden_dim": 32,
        "method.bottleneck_dim": 8,
        "method.out_dim": 64,
        "method.freeze_last_layer_epochs": 0.3,
        "views.local_crops": 3,
        "views.local_size": 8,
        "views.blur": [1.0, 0.1, 0.5],
        "views.solarise": [0.0, 0.5, 0.0],
    },
    "byol": {"method.hidden_dim": 32, "method.out_dim": 8},
    "moco": {"method.hidden_dim": 32, "method.out_dim": 8},
    "simclr": {"method.out_dim": 8},
    "simclr-continued": {"method.out_dim": 8, "backbone.init": "vit", "backbone.name": "as-init", "backbone.args": {}},
    "mae": _DECODER,
    "hpm": _DECODER,
    "inpaint": {},
    "distill": _DISTILL | {"method.targets": "online"},
    "distill-stored": _DISTILL | {"method.targets": "stored", "method.target_dim": 6},
    "mae-ema": _DECODER | {"method.target": "ema", "method.mask": "block", "views.size": "16x24"},
    "hpm-teacher": _DECODER | {"teacher.model": "vit", "method.difficulty_loss": "absolute"},
    "inpaint-mit": MIT | {"method.decoder_dim": 16},
    "dinov2": _DINOV2 | {"method.targets": "centering"},
    "dinov2-sinkhorn": _DINOV2
    | {"method.targets": "sinkhorn", "method.patch_head": "separate", "method.patch_out_dim": 24},
    "dinov2-gram": {name: value for name, value in _DINOV2.items() if "reg_tokens" not in name}
    | EVA
    | {f"method.{name}": value for name, value in _GRAM.items()},
    "lejepa": {
        "method.embedding_dim": 8,
        "method.hidden_dim": 16,
        "method.out_dim": 8,
        "method.directions": 16,
        "views.local_crops": 2,
        "views.local_size": 8,
    },
    "mae-eva": _DECODER | EVA,
}
METHODS = list(_METHODS)
"""Every method, and after a dash the variants that run other code."""


@functools.cache
def teacher_folder(family):
    """A small model with seeded weights, saved as timm would."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    architecture = fitted(_TEACHERS[family], (32, 32), 3)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        state = architecture.create().state_dict()
        state = {name: x + 0.1 * torch.randn_like(x) if x.is_floating_point() else x for name, x in state.items()}
    write_timm_folder(folder, architecture, state, Preprocessing((32, 32), (0.3, 0.4, 0.5), (0.2, 0.3, 0.4)))
    return str(folder)


@contextlib.contextmanager
def skip_without_hub():
    try:
        yield
    except tutee.InputError as error:
        if "could not be downloaded" not in str(error):
            raise
        pytest.skip(f"the model hub is out of reach: {error}")


def tiny(method, *overrides):
    """Settings for a run of milliseconds a step."""
    settings = {
        "method.name": method.partition("-")[0],
        "views.size": 16,
        "train.batch_size": 8,
        "train.steps": 8,
        # Adam turns rounding noise into full-sized steps where a gradient is exactly zero, unless epsilon outweighs it.
        "optimizer.eps": 1e-4,
        "optimizer.lr": 0.1,
        "runtime.device": "cpu",
        "runtime.workers": 0,
        "monitor.log_every": 1,
        "monitor.report": False,
        **VIT,
        **_METHODS[method],
    }
    for override in overrides:
        settings |= override
    for name in ("teacher.model", "backbone.init"):
        if isinstance(settings.get(name), str) and settings[name] in _TEACHERS:
            settings[name] = teacher_folder(settings[name])
    return settings


def write_images(root, count, size=(24, 28), seed=0):
    random = np.random.default_rng(seed)
    for number in range(count):
        folder = root / "abc"[number % 3]
        folder.mkdir(parents=True, exist_ok=True)
        coarse = random.integers(0, 156, (4, 4, 3)) + 100 * (np.arange(3) == number % 3)
        Image.fromarray(coarse.astype(np.uint8)).resize(size[::-1]).save(folder / f"{number:03d}.png")
    return root


def write_scenes(root, count, size=(24, 32), seed=0, save=lambda classes: Image.fromarray(classes)):
    """images/ and masks/: two boxes on a background, each class with its own colour. `save` makes a mask's image."""
    random, colours = np.random.default_rng(seed), np.array([[40, 40, 140], [200, 60, 40], [60, 200, 60]])
    for number in range(count):
        classes = np.zeros(size, np.uint8)
        for value in (1, 2):
            top, left = random.integers(0, np.array(size) * 2 // 3)
            classes[top : top + size[0] // 2, left : left + size[1] // 3] = value
        pixels = (colours[classes] + random.integers(-40, 40, (*size, 3))).astype(np.uint8)
        for folder, image in (("images", Image.fromarray(pixels)), ("masks", save(classes))):
            (root / folder).mkdir(parents=True, exist_ok=True)
            image.save(root / folder / f"{seed}_{number}.png")
    return root


def in_a_browser(file, look):
    """Call `look` with the page, and check what holds for every report."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    address, events = file.as_uri(), []
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page()
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, events.append)
        page.on("request", lambda request: request.url.startswith((address, "data:")) or events.append(request))
        page.goto(address)
        look(page)
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert not page.locator("script, [onerror]").count()
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert not events


def open_source(paths):
    return open_images(Reading.of({"train": list(map(str, paths)) if isinstance(paths, list) else paths})).source


def resolved_for(data, settings):
    own = Supervised if settings.get("method.name") == Supervised.name else None
    request = TrainingRequest.of(data, settings=settings, method=own)
    return resolve(request, open_inputs(request))


def perturbed_method(resolved):
    """Away from the start, where the teacher equals the student and zeroed layers stop gradients."""
    method = build_method(resolved)
    generator = torch.Generator().manual_seed(1)
    for network in filter(None, (method.student, method.teacher)):
        for _, weight in sorted(network.weights().items()):
            weight.data += 0.05 * torch.randn(weight.shape, generator=generator)
    return method


def train_step_for(resolved, device=CPU):
    return TrainStep(Plan(perturbed_method(resolved), World(device)))


def batches_for(resolved, train_step, steps=range(3, 6)):
    return zip(steps, make_loader(resolved, train_step.plan).batches(steps, 0, train_step.plan.device), strict=True)


def trained(data, settings):
    """The state after three steps from the middle of a run."""
    resolved = resolved_for(data, settings)
    train_step = train_step_for(resolved)
    for step, batch in batches_for(resolved, train_step):
        assert not train_step.step(step, batch).skipped
    return train_step.state()


def assert_same(actual, expected, tolerance=0.0):
    assert actual.keys() == expected.keys()
    for name in expected:
        torch.testing.assert_close(
            actual[name], expected[name], rtol=0, atol=tolerance, msg=lambda m, n=name: f"{n}: {m}"
        )


def pretrain(data, out, settings, **options):
    return tutee.pretrain(data, out, settings=settings, **{"quiet": True} | options)


def final_state(run):
    return checkpoints.load_tensors(checkpoints.saved(Path(run) / "checkpoints")[-1])


def flags(settings):
    """Settings as --set arguments."""
    flat = {}
    for name, value in settings.items():
        flat |= {f"{name}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {name: value}
    return [word for name, value in flat.items() for word in ("--set", f"{name}={json.dumps(value)}")]


def command(*arguments):
    return [sys.executable, "-m", "tutee", *map(str, arguments)]


def reference(name):
    return load_file(FIXTURES / "reference" / f"{name}.safetensors")


def under(prefix, tensors):
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def heavy_but(cases, *light, soak=()):
    """The parameters of a test. `make test` runs the `light` ones, and only `make test-soak` those in `soak`."""

    def marks(case):
        if case in light:
            return []
        return [pytest.mark.soak if case in soak else pytest.mark.heavy]

    return [pytest.param(case, marks=marks(case)) for case in cases]
