"""The blocks of any timm model, as timm's own tables group its parameters."""

from typing import Any

from timm.models import group_parameters


def block_numbers(model: Any) -> dict[str, int]:
    """Return each parameter's block number, from 0 for the stem. A last norm belongs to the last block."""
    if hasattr(model, "group_matcher"):
        return dict(group_parameters(model, model.group_matcher(coarse=False), reverse=True))
    children = [name for name, child in model.named_children() if any(True for _ in child.parameters())]
    place = {name: number for number, name in enumerate(children)}
    return {name: place.get(name.partition(".")[0], 0) for name, _ in model.named_parameters()}


def block_count(model: Any) -> int:
    return max(block_numbers(model).values(), default=0) + 1


def freeze_trunk(model: Any, trained_blocks: int) -> None:
    """Freeze all but the last `trained_blocks` blocks. The frozen ones then cost no backward pass."""
    numbers = block_numbers(model)
    first = block_count(model) - trained_blocks
    for name, weight in model.named_parameters():
        if numbers[name] < first:
            weight.requires_grad_(False)
