"""Building a run's networks from its seed, and trying them on two images before any training."""

from typing import Any

import numpy as np
import torch

from tutee.methods.base import Method, sample_views
from tutee.nets.backbones.blocks import block_count, block_numbers, freeze_trunk
from tutee.nets.backbones.families import adaptor_for
from tutee.nets.deferred import deferring_weights
from tutee.nets.layers.dropping import use_keyed_drops
from tutee.nets.layers.norms import fix_statistics, follows_the_batch
from tutee.nets.stage import Context, Network, spare_buffers
from tutee.system.errors import InputError, first_line, some
from tutee.training.resolve import ResolvedRun


def build_method(resolved: ResolvedRun) -> Method[Any]:
    """The method with its starting weights, on the CPU."""
    settings = resolved.settings
    drop_path = {"drop_path_rate": settings.backbone.drop_path} if settings.backbone.drop_path else {}
    with torch.random.fork_rng(devices=[]):  # The caller's generator is left as it was.
        torch.default_generator.manual_seed(settings.train.seed)
        model = resolved.architecture.create(**drop_path)
        if resolved.inputs.init:
            resolved.inputs.init.load_into(model)
        adaptor = adaptor_for(model)
        use_keyed_drops(model)
        if settings.backbone.trained_blocks != "all":
            freeze_trunk(model, settings.backbone.trained_blocks)
        if settings.backbone.freeze_statistics:
            fix_statistics(model)
        backbone = adaptor(model, settings.views.size, fast=settings.runtime.fast)
        method = resolved.method_type(resolved.options, settings, resolved.timeline, backbone, resolved.online_teacher)
    depth, decay = block_count(model) - 1, settings.optimizer.layer_decay
    method.block_rates = {f"backbone.{name}": decay ** (depth - block) for name, block in block_numbers(model).items()}
    return method


def build_in_parts(resolved: ResolvedRun) -> Method[Any]:
    """The same method, with its large weights left for the plan to make, so that a rank holds only its own."""
    with deferring_weights(lambda: filter(None, (method.student, method.teacher))):
        method = build_method(resolved)
    return method


def check_settings_apply(resolved: ResolvedRun, method: Method[Any]) -> None:
    """Refuse a setting that the user changed and the method would ignore."""
    if resolved.settings.teacher.models[1:] and not resolved.stored_targets:
        raise InputError(f"{method.name} with these settings takes one --teacher; only stored targets join several")
    if idle := sorted(resolved.changed & method.ignored_settings()):
        raise InputError(f"{method.name} with these settings does not use {some(idle)}; leave that out")


def dry_run_networks(method: Method[Any]) -> None:
    """Refuse, as bad input, networks that cannot take these views or that would break the same-result promise."""
    settings, teacher = method.settings, method.teacher or Network([])
    name = settings.backbone.name
    last = settings.train.batch_size % settings.micro_batch_size or settings.micro_batch_size
    if last == 1 and follows_the_batch(method.student):
        raise InputError(
            f"BatchNorm needs two images or more in every micro-batch, and a batch of {settings.train.batch_size} "
            f"in micro-batches of {settings.micro_batch_size} leaves one"
        )
    context = Context(0, method.timeline.steps - 1, np.arange(2), torch.device("cpu"))
    views, generator = sample_views(method), torch.get_rng_state()
    try:
        with torch.no_grad(), spare_buffers(method.student), spare_buffers(teacher):
            target = teacher(method.teacher_input(views, context), context) if method.teacher else {}
            guide = {key: target[key] for key in method.guides if key in target}
            output = method.student(method.student_input(views, guide, context), context)
    except (RuntimeError, AssertionError, ValueError) as error:
        sizes = " and ".join(sorted({f"{x.shape[2]}x{x.shape[3]}" for x in views.values() if x.ndim == 4}))
        remedy = "--image-size, or set views.local_crops=0" if "local" in views else "--image-size"
        raise InputError(f"{name} cannot take {sizes} views ({first_line(error)}); try another {remedy}") from error
    for member, found in (("batch_wide", target), ("coupled", output)):
        if isinstance(names := getattr(method, member), str) or not set(names) <= found.keys():
            raise InputError(f"{method.name}.{member} must be a tuple of names among {tuple(found)}, not {names!r}")
    if not torch.equal(generator, torch.get_rng_state()):
        torch.set_rng_state(generator)
        raise InputError(
            f"{name} or the method draws from torch's global generator, so runs could not be repeated or resumed; "
            "turn off drop_rate, drop_block_rate and patch_drop_rate in backbone.args, and draw with context.uniform"
        )
