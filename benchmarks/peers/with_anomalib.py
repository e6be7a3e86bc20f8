"""anomalib's PatchCore, on tutee's split. anomalib is no dependency of tutee's, so install it for this case."""

import time

import numpy as np
import torch
from anomalib.models.image.patchcore.torch_model import PatchcoreModel
from sklearn.metrics import roc_auc_score
from torchvision.transforms.v2 import functional as T

from benchmarks.peers import cases
from tutee.config.presets import IMAGENET_DATA
from tutee.config.settings import Reading
from tutee.data.catalogue.split import open_split
from tutee.tasks.anomalies.truth import sounds_good

_CORESET = 0.01  # The paper's quicker setting. anomalib's default of 0.1 takes ten times as long to choose.


def _is_good(source):
    return np.array([sounds_good(source.index.label(number)) for number in range(len(source))])


def _batches(source, numbers, device):
    for some in np.array_split(numbers, -(-len(numbers) // 8)):
        images = [torch.from_numpy(source.read(number).pixels).permute(2, 0, 1).expand(3, -1, -1) for number in some]
        resized = torch.stack([T.resize(image / 255, [256, 256]) for image in images])
        yield T.normalize(resized, IMAGENET_DATA["mean"], IMAGENET_DATA["std"]).to(device)


@torch.no_grad()
def anomalies(given, name):
    split = open_split(Reading.of({"train": [getattr(given, name)], "val_share": cases.HELD_OUT.get(name)}))
    torch.manual_seed(0)
    model = PatchcoreModel(["layer2", "layer3"], "wide_resnet50_2").to(given.device)
    began = time.perf_counter()
    for batch in _batches(split.train, np.flatnonzero(_is_good(split.train)), given.device):
        model(batch)
    model.subsample_embedding(_CORESET)
    model.eval()
    batches = _batches(split.val, np.arange(len(split.val)), given.device)
    scores = torch.cat([model(batch).pred_score for batch in batches]).cpu().numpy()
    seconds = time.perf_counter() - began
    scored = ~split.val.twinned()
    return {"seconds": seconds, "auroc": roc_auc_score(~_is_good(split.val)[scored], scores[scored])}
