"""A convolutional backbone of tutee's in a U-Net of segmentation_models_pytorch: python examples/unet.py RUN"""

import sys

import segmentation_models_pytorch as smp
import torch


def unet(run, classes):
    """Normalise its input by `model.encoder.model.pretrained_cfg`'s mean and std."""
    return smp.Unet(f"tu-local-dir:{run}/backbone", classes=classes)


if __name__ == "__main__":
    print(unet(sys.argv[1], classes=3)(torch.rand(2, 3, 64, 64)).shape)
