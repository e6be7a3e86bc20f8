"""Embedding as people do without tutee: a DataLoader in front of a timm model, or of ONNX Runtime."""

import tempfile
import time

import timm
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import tutee
from benchmarks.peers import cases
from tutee.system.devices import cores


def _images_per_s(given, encode):
    """With workers or without, whichever a trial finds quicker."""
    images = ImageFolder(given.embedded, timm.data.create_transform(224, interpolation="bicubic", crop_pct=0.875))

    def rate(workers, count):
        loader = DataLoader(images, 32, sampler=range(min(count, len(images))), num_workers=workers)
        start = time.perf_counter()
        features = torch.cat([encode(batch) for batch, _ in loader])
        return len(features) / (time.perf_counter() - start)

    rate(0, 32)
    workers = max((0, min(8, cores() // 2)), key=lambda workers: rate(workers, 48 * cores()))
    return {"images_per_s": rate(workers, len(images)), "workers": workers}


def _exported(folder, kind):
    tutee.export(cases.EMBEDDER, out := f"{folder}/model{'.onnx' * (kind == 'onnx')}", format=kind)
    return out


def embed(given):
    with tempfile.TemporaryDirectory() as folder:
        model = timm.create_model(f"local-dir:{_exported(folder, 'timm')}", pretrained=True).eval().to(given.device)
    with torch.inference_mode(), torch.autocast(given.device, torch.bfloat16, enabled=given.precision == "bf16"):
        return _images_per_s(given, lambda images: model(images.to(given.device)).float().cpu())


def embed_onnx(given):
    """Always in fp32 on the CPU."""
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        session = onnxruntime.InferenceSession(_exported(folder, "onnx"), providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return _images_per_s(given, lambda images: torch.from_numpy(session.run(None, {name: images.numpy()})[0]))
