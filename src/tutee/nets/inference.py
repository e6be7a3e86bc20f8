"""A backbone rearranged to give its features sooner, for as long as its weights stay as they are."""

import copy
import itertools
from typing import Any

import torch
from timm.layers import Attention, LayerScale, Mlp
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from tutee.nets.layers.channels_last import use_channels_last
from tutee.nets.layers.convolution import use_products_on_small_maps
from tutee.nets.layers.linear import use_fast_products
from tutee.nets.layers.opaque import known_modules
from tutee.nets.layers.packed import pack_fixed_weights
from tutee.system.devices import inference_precision

# These call their children in the order that they hold them, and use a convolution's output only once.
_CHAINS = (nn.Sequential, ResNet, BasicBlock, Bottleneck)


def _fixed(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values, requires_grad=False)


def _last_of(module: nn.Module) -> nn.Module:
    while type(module) is nn.Sequential and len(module):
        module = module[-1]
    return module


def _fold_batch_norms(chain: nn.Module) -> None:
    norm: Any
    for (_, before), (name, norm) in itertools.pairwise(list(chain.named_children())):
        layer = _last_of(before)
        if type(layer) is nn.Conv2d and type(norm) is nn.BatchNorm2d and norm.running_var is not None:
            statistics: Any = norm.running_mean, norm.running_var, norm.eps
            layer.weight, layer.bias = fuse_conv_bn_weights(  # type: ignore[call-arg]
                layer.weight, layer.bias, *statistics, norm.weight, norm.bias
            )
            setattr(chain, name, nn.Identity())


def _fold_layer_scales(block: Any) -> None:
    if not (type(block.attn) is Attention and type(block.mlp) is Mlp):
        return
    for name, layer in (("ls1", block.attn.proj), ("ls2", block.mlp.fc2)):
        scale = getattr(block, name)
        if type(scale) is LayerScale and type(layer) is nn.Linear:
            layer.weight = _fixed(layer.weight * scale.gamma[:, None])
            layer.bias = None if layer.bias is None else _fixed(layer.bias * scale.gamma)
            setattr(block, name, nn.Identity())


@torch.no_grad()
def for_inference(model: nn.Module) -> Any:
    """Return a quicker twin of a model in evaluation mode, whose features are the same up to rounding.

    The model is not changed. The two share tensors, so the twin must be made again when the model's weights change.
    """
    shared = {id(x): _fixed(x.detach()) for x in model.parameters()} | {id(x): x for x in model.buffers()}
    twin = copy.deepcopy(model, shared)
    for module in list(known_modules(twin)):
        if type(module) in _CHAINS:
            _fold_batch_norms(module)
        elif type(module) is Block:
            _fold_layer_scales(module)
    pack_fixed_weights(twin, next(twin.parameters()).device, inference_precision.get())
    use_channels_last(twin)
    use_fast_products(twin)
    use_products_on_small_maps(twin)
    return twin
