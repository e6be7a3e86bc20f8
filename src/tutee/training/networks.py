"""Building a run's networks from its seed, and trying them on two images before any training."""

import copy
from typing import Any

import numpy as np
import torch

from tutee import methods
from tutee.methods.base import Method, sample_views
from tutee.nets.backbones.blocks import block_count, block_numbers, freeze_trunk
from tutee.nets.backbones.families import adaptor_for
from tutee.nets.deferred import deferring_weights
from tutee.nets.layers.dropping import use_keyed_drops
from tutee.nets.layers.norms import fix_statistics, follows_the_batch
from tutee.nets.stage import Context, Flow, Network, spare_buffers
from tutee.system.errors import InputError, first_line, some
from tutee.training.resolve import ResolvedRun

_SETTINGS_OF_BLOCKS = {"backbone.trained_blocks", "backbone.drop_path", "optimizer.layer_decay"}


def build_method(resolved: ResolvedRun) -> Method[Any]:
    """Return the method with its starting weights, on the CPU."""
    settings = resolved.settings
    with torch.random.fork_rng(devices=[]):  # The caller's generator is left as it was.
        torch.default_generator.manual_seed(settings.train.seed)
        model = _create_backbone(resolved)
        backbone = adaptor_for(model)(model, settings.views.size, fast=settings.runtime.fast)
        method = resolved.method_type(resolved.options, settings, resolved.timeline, backbone, resolved.online_teacher)
    if resolved.head:
        method.student.stages[-1].load_state_dict(resolved.head)

    last_block = block_count(model) - 1
    decay = settings.optimizer.layer_decay
    blocks = block_numbers(model)
    method.block_rates = {f"backbone.{name}": decay ** (last_block - block) for name, block in blocks.items()}
    return method


def _create_backbone(resolved: ResolvedRun) -> Any:
    backbone = resolved.settings.backbone
    args = {"drop_path_rate": backbone.drop_path} if backbone.drop_path else {}
    model = resolved.architecture.create(**args)
    if resolved.inputs.init:
        resolved.inputs.init.load_into(model)
    use_keyed_drops(model)
    if backbone.trained_blocks != "all":
        freeze_trunk(model, backbone.trained_blocks)
    if backbone.freeze_statistics:
        fix_statistics(model)
    return model


def build_in_parts(resolved: ResolvedRun) -> Method[Any]:
    """Return the same method, with its large weights left for the plan to make, so that a rank holds only its own."""
    with deferring_weights(lambda: filter(None, (method.student, method.teacher))):
        method = build_method(resolved)
    return method


def is_built_in(method: Method[Any]) -> bool:
    """Whether this is one of tutee's methods, which can be copied and do not build the run's length into a network."""
    return type(method).__module__.startswith(f"{methods.__name__}.")


def change_settings(method: Method[Any], resolved: ResolvedRun) -> None:
    """Give a built-in method the settings of a run that has the same networks as the one that it was built for."""
    method.options = resolved.options
    method.settings = resolved.settings
    method.timeline = resolved.timeline


def spare_method(method: Method[Any], resolved: ResolvedRun) -> Method[Any]:
    """Return a method with the same networks and the settings of `resolved`, which a trial may use up."""
    if not is_built_in(method):
        return build_method(resolved)
    teacher = resolved.online_teacher
    spare = copy.deepcopy(method, {id(teacher): teacher})
    change_settings(spare, resolved)
    return spare


def check_settings_apply(resolved: ResolvedRun, method: Method[Any]) -> None:
    """Refuse a setting that the user changed and the method would ignore."""
    if len(resolved.settings.teacher.models) > 1 and not resolved.stored_targets:
        raise InputError(f"{method.name} with these settings takes one --teacher; only stored targets join several")
    _check_needs_no_blocks(resolved)
    ignored = sorted(resolved.changed & method.ignored_settings())
    if ignored:
        raise InputError(f"{method.name} with these settings does not use {some(ignored)}; leave that out")


def _check_needs_no_blocks(resolved: ResolvedRun) -> None:
    maker = resolved.architecture.own_maker
    asked = sorted(resolved.changed & _SETTINGS_OF_BLOCKS)
    if resolved.settings.runtime.plan == "pipeline":
        asked.append("--plan pipeline")
    if maker and asked:
        raise InputError(f"{asked[0]} needs blocks, and tutee knows nothing of the inside of {maker.title}")


def dry_run_networks(method: Method[Any]) -> None:
    """Refuse, as bad input, networks that cannot take these views or that would break the same-result promise."""
    _check_micro_batches(method)
    generator_before = torch.get_rng_state()
    _try_forward_passes(method)
    if not torch.equal(generator_before, torch.get_rng_state()):
        torch.set_rng_state(generator_before)
        raise InputError(
            f"{method.settings.backbone.name} or the method draws from torch's global generator, so runs could not be "
            "repeated or resumed; turn off drop_rate, drop_block_rate and patch_drop_rate in backbone.args, use "
            "nn.Dropout in a network of your own, and draw with context.uniform in a method"
        )


def _check_micro_batches(method: Method[Any]) -> None:
    batch_size = method.settings.train.batch_size
    micro_batch_size = method.settings.micro_batch_size
    last_size = batch_size % micro_batch_size or micro_batch_size
    if last_size == 1 and follows_the_batch(method.student):
        raise InputError(
            f"BatchNorm needs two images or more in every micro-batch, and a batch of {batch_size} "
            f"in micro-batches of {micro_batch_size} leaves one"
        )


def _try_forward_passes(method: Method[Any]) -> None:
    teacher = method.teacher or Network([])
    context = Context(0, method.timeline.steps - 1, np.arange(2), torch.device("cpu"))
    views = sample_views(method)
    try:
        with torch.no_grad(), spare_buffers(method.student), spare_buffers(teacher):
            target = teacher(method.teacher_input(views, context), context) if method.teacher else {}
            guide = {name: target[name] for name in method.guides if name in target}
            output = method.student(method.student_input(views, guide, context), context)
    except (RuntimeError, AssertionError, ValueError) as error:
        raise _cannot_take(method, views, error) from error
    _check_names(method, "batch_wide", method.batch_wide, target)
    _check_names(method, "coupled", method.coupled, output)


def _cannot_take(method: Method[Any], views: Flow, error: Exception) -> InputError:
    sizes = {f"{view.shape[2]}x{view.shape[3]}" for view in views.values() if view.ndim == 4}
    remedy = "try another --image-size"
    if "local" in views:
        remedy += ", or set views.local_crops=0"
    name = method.settings.backbone.name
    return InputError(f"{name} cannot take {' and '.join(sorted(sizes))} views ({first_line(error)}); {remedy}")


def _check_names(method: Method[Any], attribute: str, names: Any, flow: Flow) -> None:
    if isinstance(names, str) or not set(names) <= flow.keys():
        raise InputError(f"{method.name}.{attribute} must be a tuple of names among {tuple(flow)}, not {names!r}")
