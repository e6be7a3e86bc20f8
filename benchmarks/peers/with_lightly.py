"""lightly's side of each case: its transforms, heads and losses on timm's backbones, with tutee's settings.

DINO's crops of one size share a pass, AdamW is fused, convolutions are channels-last, and loading is tuned.
"""

import copy
import itertools
import math
import os
import tempfile
import time
from pathlib import Path

from torchvision.transforms import InterpolationMode

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"

import timm
import torch
from lightly import transforms
from lightly.data import LightlyDataset
from lightly.loss import DINOLoss, IBOTPatchLoss, KoLeoLoss, NegativeCosineSimilarity, NTXentLoss
from lightly.models import modules
from lightly.models import utils as parts
from timm.layers import DropPath
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import tutee
from benchmarks.peers import cases, measure
from tutee.data.preprocess import Preprocessing
from tutee.model_io.timm_folder import write_timm_folder
from tutee.system.devices import cores
from tutee.training.inputs import open_inputs
from tutee.training.request import TrainingRequest
from tutee.training.resolve import resolve


def _adamw(model, **options):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [w for w in trained if w.ndim > 1]},
        {"params": [w for w in trained if w.ndim < 2], "weight_decay": 0},
    ]
    return torch.optim.AdamW(groups, fused=True, **options)


def _autocast(given):
    return torch.autocast(given.device, torch.bfloat16, enabled=given.precision == "bf16")


def _placed(model, given):
    model.to(given.device, memory_format=torch.channels_last)
    if given.compile:
        model.compile(dynamic=False)
    return model


def views(given, folder):
    dataset = LightlyDataset(getattr(given, folder), transform=transforms.DINOTransform(n_local_views=8))

    def make(_):
        for number in range(len(dataset)):
            dataset[number]

    return measure.time_views(make, len(dataset))


def dino_step(given, images, args=None, head=(384, 2048, 256, 65536), sides=(224, 96)):
    def network(drop_path):
        vit = timm.create_model(
            "vit_small_patch16_224", num_classes=0, dynamic_img_size=True, drop_path_rate=drop_path, **args or {}
        )
        return _placed(nn.Sequential(vit, modules.DINOProjectionHead(*head)), given)

    student, teacher, criterion = network(0.1), network(0.0).requires_grad_(False), DINOLoss(head[-1]).to(given.device)
    optimizer = _adamw(student, lr=1e-5, weight_decay=0.2)
    large, small = (
        torch.randn(n * images, 3, side, side).to(given.device) for n, side in zip((2, 8), sides, strict=True)
    )

    def one(large=large, small=small):
        with _autocast(given):
            with torch.no_grad():
                target = teacher(large).chunk(2)
            loss = criterion(target, [*student(large).chunk(2), *student(small).chunk(8)])
        loss.backward()
        gradients = [weight.grad for weight in student.parameters() if weight.grad is not None]
        factors = (3 / (torch.stack(torch._foreach_norm(gradients)) + 1e-6)).clamp_max(1)
        torch._foreach_mul_(gradients, factors.unbind())
        optimizer.step()
        optimizer.zero_grad()
        parts.update_momentum(student, teacher, 0.998)

    return one


def dino_run(given, folder):
    images, (skipped, timed) = cases.batch_size("dino", given.device), cases.dino_steps(given.device)
    dataset = LightlyDataset(getattr(given, folder), transform=transforms.DINOTransform(n_local_views=8))
    on_gpu, one = given.device != "cpu", dino_step(given, images)
    loader = DataLoader(dataset, images, shuffle=True, num_workers=min(16, cores() - 1) * on_gpu, pin_memory=on_gpu)
    for number, (crops, *_) in enumerate(itertools.islice(loader, skipped + timed), 1):
        crops = [x.to(given.device, non_blocking=True) for x in crops]
        one(torch.cat(crops[:2]), torch.cat(crops[2:]))
        if number == skipped:
            measure.wait(given.device)
            start = time.perf_counter()
    measure.wait(given.device)
    return {"images_per_s": timed * images / (time.perf_counter() - start)}


class _Dinov2(nn.Module):
    def __init__(self, drop_path):
        super().__init__()
        vit = timm.create_model("vit_small_patch14_dinov2", num_classes=0, img_size=224, dynamic_img_size=True)
        for block in vit.blocks if drop_path else ():
            block.drop_path1, block.drop_path2 = DropPath(drop_path), DropPath(drop_path)
        self.encoder = modules.MaskedVisionTransformerTIMM(vit, pos_embed_initialization="skip")
        self.head = modules.DINOv2ProjectionHead(384, 2048, 256, 65536)

    def forward(self, images, scored=None, mask=None):
        tokens = self.encoder.encode(images, mask=mask)
        return tokens[:, 0], self.head(tokens[:, 0]), None if scored is None else self.head(tokens[scored])


def _dinov2(given, images):
    student, teacher = _placed(_Dinov2(0.3), given), _placed(_Dinov2(0.0), given).requires_grad_(False)
    classes, patches, koleo = DINOLoss().to(given.device), IBOTPatchLoss().to(given.device), KoLeoLoss()
    optimizer = _adamw(student, lr=1e-5, weight_decay=0.2)
    large, small = (torch.randn(n * images, 3, side, side, device=given.device) for n, side in ((2, 224), (8, 98)))

    def one():
        blocks = parts.random_block_mask((len(large), 16, 16), device=given.device)
        mask = F.pad(blocks.flatten(1), (1, 0))
        with _autocast(given):
            with torch.no_grad():
                _, target, patch_target = teacher(large, mask)
            features, logits, patch_logits = student(large, mask, mask)
            loss = classes(target.chunk(2), [*logits.chunk(2), *student(small)[1].chunk(8)])
            loss = loss + patches(patch_target, patch_logits, blocks) + 0.1 * sum(map(koleo, features.chunk(2)))
        loss.backward()
        for network in (student.encoder, student.head):
            nn.utils.clip_grad_norm_(network.parameters(), 3.0)
        optimizer.step()
        optimizer.zero_grad()
        parts.update_momentum(student, teacher, 0.996)

    return one


class _Mae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = modules.MaskedVisionTransformerTIMM(timm.create_model("vit_base_patch16_224", num_classes=0))
        self.decoder = modules.MaskedVisionTransformerDecoderTIMM(196, embed_dim=512, depth=8, num_heads=16)
        self.narrow, self.paint = nn.Linear(768, 512), nn.Linear(512, 768)

    def forward(self, images):
        kept, hidden = parts.random_token_mask((len(images), 197), 0.75, device=images.device)
        seen = self.narrow(self.encoder.encode(images, idx_keep=kept))
        tokens = parts.set_at_index(seen.new_zeros(len(images), 197, 512), kept, seen)
        painted = self.paint(parts.get_at_index(self.decoder(tokens, idx_mask=hidden), hidden))
        return F.mse_loss(painted, parts.normalize_mean_var(parts.get_at_index(parts.patchify(images, 16), hidden - 1)))


def _mae(given, images):
    model, batch = _placed(_Mae(), given), torch.randn(images, 3, 224, 224, device=given.device)
    optimizer = _adamw(model, lr=1e-5, betas=(0.9, 0.95), weight_decay=0.05)

    def one():
        with _autocast(given):
            loss = model(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return one


def step(given, name):
    before = measure.peak_mb(given.device)
    one = {"dino-vit-small": dino_step, "dinov2-short": _dinov2, "mae-vit-base": _mae}[name](
        given, cases.batch_size(name, given.device)
    )
    return measure.time_steps(one, given.device, before, given.count)


def _follow_schedule(optimizer, settings, progress):
    warm_up = settings.optimizer.warmup
    fall = math.cos(math.pi / 2 * (progress - warm_up) / (1 - warm_up)) ** 2
    for group in optimizer.param_groups:
        group["lr"] = settings.peak_lr * (progress / warm_up if progress < warm_up else fall)


class _Simclr:
    def __init__(self, given, resolved):
        self.given, self.settings = given, (settings := resolved.settings)
        self.backbone, width = (backbone := resolved.architecture.create()), backbone.num_features
        head = modules.SimCLRProjectionHead(width, width, settings.method["out_dim"])
        self.student = _placed(nn.Sequential(backbone, head), given)
        self.optimizer = _adamw(self.student, weight_decay=settings.optimizer.weight_decay)
        self.criterion = NTXentLoss(settings.method["temperature"])

    def step(self, views, progress):
        _follow_schedule(self.optimizer, self.settings, progress)
        both = torch.cat(views).to(self.given.device, non_blocking=True, memory_format=torch.channels_last)
        with _autocast(self.given):
            loss = self.criterion(*self.student(both).chunk(2))
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


class _WithTeacher:
    """BYOL or MoCo v3."""

    def __init__(self, given, resolved):
        self.given, self.settings = given, (settings := resolved.settings)
        method, backbone = settings.method, resolved.architecture.create()
        widths = backbone.num_features, method["hidden_dim"], method["out_dim"]
        predictor = modules.BYOLPredictionHead(widths[2], *widths[1:])
        if method["name"] == "byol":
            projector = modules.BYOLProjectionHead(*widths)
        else:  # As published, which lightly's heads are not quite.
            projector = modules.MoCoProjectionHead(*widths, batch_norm=True)
            projector.layers[-1], predictor.layers[-1].bias = nn.BatchNorm1d(widths[2], affine=False), None
        self.backbone, encoder = backbone, nn.Sequential(backbone, projector)
        self.teacher = _placed(copy.deepcopy(encoder).requires_grad_(False), given)
        self.student = _placed(nn.Sequential(encoder, predictor), given)
        self.optimizer = _adamw(self.student, weight_decay=settings.optimizer.weight_decay)
        self.cosine = NegativeCosineSimilarity()

    def _loss(self, prediction, target):
        if self.settings.method["name"] == "byol":
            return 2 + 2 * self.cosine(prediction, target)
        temperature = self.settings.method["temperature"]  # lightly's NTXentLoss is SimCLR's, with other negatives.
        logits = F.normalize(prediction, dim=1) @ F.normalize(target, dim=1).T / temperature
        return 2 * temperature * F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))

    def step(self, views, progress):
        _follow_schedule(self.optimizer, settings := self.settings, progress)
        views = [x.to(self.given.device, non_blocking=True, memory_format=torch.channels_last) for x in views]
        with _autocast(self.given):
            with torch.no_grad():
                targets = [self.teacher(x) for x in views]
            loss = self._loss(self.student(views[0]), targets[1]) + self._loss(self.student(views[1]), targets[0])
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        momentum = 1 - (1 - settings.teacher.momentum) * math.cos(math.pi / 2 * progress) ** 2
        parts.update_momentum(self.student[0], self.teacher, momentum)


def _train_step(given, resolved):
    return (_Simclr if resolved.settings.method["name"] == "simclr" else _WithTeacher)(given, resolved)


def _batches(given, settings, workers):
    views, data = settings.views, settings.data
    shared = {
        "input_size": views.size[0],
        "min_scale": views.area[0],
        "normalize": {"mean": data.mean, "std": data.std},
    }
    shared |= {"cj_prob": views.jitter, "cj_bright": views.brightness, "cj_contrast": views.contrast}
    shared |= {"cj_sat": views.saturation, "cj_hue": views.hue, "random_gray_scale": views.grey, "hf_prob": views.flip}
    both = transforms.BYOLTransform(
        *(
            view(gaussian_blur=views.blur[n], solarization_prob=views.solarise[n], **shared)
            for n, view in enumerate((transforms.BYOLView1Transform, transforms.BYOLView2Transform))
        )
    )
    for view in both.transforms:
        view.transform.transforms[0].interpolation = InterpolationMode.BICUBIC
    loader = DataLoader(
        LightlyDataset(f"{given.cifar10}/train", transform=both),
        settings.train.batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=given.device != "cpu",
    )
    return (batch[0] for _ in itertools.count() for batch in loader)


def _setup(given, method, **length):
    """tutee's settings for this data and length."""
    request = TrainingRequest.of(f"{given.cifar10}/train", method=method, **length)
    return resolve(request, open_inputs(request))


def _ready(given, resolved):
    """Take the quickest split of the cores between loading and the step. Returns its workers and seconds a step."""
    trial, times = _train_step(given, resolved), {}
    for workers, threads in {(0, cores()), (cores() // 2, math.ceil(cores() / 2)), (cores(), cores())}:
        torch.set_num_threads(threads)
        for number, batch in enumerate(itertools.islice(_batches(given, resolved.settings, workers), 18)):
            if number == 6:
                start = time.perf_counter()
            trial.step(batch, 0.5)
        measure.wait(given.device)
        times[workers, threads] = time.perf_counter() - start
    workers, threads = min(times, key=times.get)
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    return workers, times[workers, threads] / 12


def run(given, method):
    workers, _ = _ready(given, resolved := _setup(given, method, epochs=cases.RUN_EPOCHS))
    start, steps = time.perf_counter(), resolved.timeline.steps
    train_step = _train_step(given, resolved)
    for number, batch in enumerate(itertools.islice(_batches(given, resolved.settings, workers), steps)):
        train_step.step(batch, number / steps)
    measure.wait(given.device)
    seconds = time.perf_counter() - start
    return {
        "images_per_s": steps * resolved.settings.train.batch_size / seconds,
        "seconds": seconds,
        "workers": workers,
    }


def race(given, method):
    """Its schedules follow the clock, so that it uses all of the time."""
    workers, each = _ready(given, _setup(given, method))
    resolved = _setup(given, method, steps=round(given.knn_seconds / each))
    start, steps = time.perf_counter(), 0
    train_step, batches = _train_step(given, resolved), _batches(given, resolved.settings, workers)
    while (seconds := time.perf_counter() - start) < given.knn_seconds:
        train_step.step(next(batches), seconds / given.knn_seconds)
        steps += 1
    with tempfile.TemporaryDirectory() as folder:
        state = train_step.backbone.cpu().state_dict()
        write_timm_folder(Path(folder), resolved.architecture, state, Preprocessing.of(resolved.settings))
        knn = tutee.evaluate(folder, given.cifar10, probe="knn", baselines=False, quiet=True)["knn"]["20"]
    return {"knn": knn, "seconds": seconds, "steps": steps, "workers": workers}


def adapt(given):
    """SimCLR behind the same frozen blocks, on all patches of the same views, and with workers if they gain."""
    size, (skipped, timed) = cases.ADAPTING["image_size"], cases.ADAPT_STEPS
    plan = tutee.adapt(f"{given.eurosat}/train", steps=1, dry_run=True, quiet=True, **cases.ADAPTING)
    views, weights = plan["views"], tutee.load(cases.EMBEDDER).backbone.state_dict()
    vit = timm.create_model("vit_small_patch14_dinov2", num_classes=0, img_size=size).requires_grad_(False)
    vit.load_state_dict(timm.models.vision_transformer.checkpoint_filter_fn(weights, vit))
    for part in (*vit.blocks[-plan["backbone"]["trained_blocks"] :], vit.norm):
        part.requires_grad_()
    model = _placed(nn.Sequential(vit, nn.Linear(384, plan["method"]["out_dim"])), given)
    optimizer, criterion = _adamw(model, lr=3e-4), NTXentLoss(plan["method"]["temperature"])
    colour = {"cj_bright": views["brightness"], "cj_contrast": views["contrast"], "cj_sat": views["saturation"]}
    colour |= {"cj_hue": 0, "random_gray_scale": 0, "gaussian_blur": 0}
    transform = transforms.SimCLRTransform(size, min_scale=views["area"][0], vf_prob=0.5, rr_prob=0.5, **colour)
    for view in transform.transforms:
        view.transform.transforms[0].interpolation = InterpolationMode.BICUBIC
    dataset = LightlyDataset(f"{given.eurosat}/train", transform=transform)

    def rate(workers):
        loader = DataLoader(dataset, cases.ADAPTING["batch_size"], shuffle=True, num_workers=workers)
        for number, (crops, *_) in enumerate(itertools.islice(loader, skipped + timed), 1):
            with _autocast(given):
                loss = criterion(*model(torch.cat(crops).to(given.device)).chunk(2))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if number == skipped:
                measure.wait(given.device)
                start = time.perf_counter()
        measure.wait(given.device)
        return timed * cases.ADAPTING["batch_size"] / (time.perf_counter() - start)

    return {"images_per_s": max(map(rate, (0, min(8, cores() // 2))))}
