"""What the simulator forecasts for deep pipelines. Nothing here is timed, and messages cost nothing.

python benchmarks/pipeline_forecast.py
"""

import tempfile
from pathlib import Path

from tutee.data.preprocess import Preprocessing
from tutee.model_io.timm_folder import write_timm_folder
from tutee.nets.backbones.architecture import Architecture
from tutee.parallel.layout import Layout
from tutee.parallel.pipeline.partition import partition_stages
from tutee.parallel.pipeline.schedule import Workload, make_schedule
from tutee.training.networks import build_method
from tutee.training.request import TrainingRequest
from tutee.training.trial import resolve_trial


def equal_stages():
    print("Equal stages, teacher : forward : backward = 2 : 3 : 6 (time, idle, micro-batches held)")
    for stages in (4, 8, 16):
        costs = (2.0,) * stages, (3.0,) * stages, (6.0,) * stages
        for count in (2 * stages, 4 * stages, 8 * stages):
            cells = []
            for name in ("gpipe", "1f1b", "tspipe"):
                ahead = name == "tspipe"
                table = make_schedule(name, Workload(count, *costs, teach=not ahead, ahead=ahead, split=ahead))
                cells.append(f"{name} {table.step_time:.0f}, {table.idle_share:.1%}, {table.peak_activations}")
            print(f"{stages:2} stages, {count:3} micro-batches:", " | ".join(cells))


def real_networks(title, ranks, **options):
    """Layer-wise model parallelism runs one stage at a time, so it takes as long as one device."""
    method = build_method(resolve_trial(TrainingRequest.of(image_size=224, **options)))
    partition = partition_stages(method, ranks)
    for count in (2 * ranks, 4 * ranks):
        cells = []
        for name in ("gpipe", "tspipe"):
            work = Layout("pipeline", ranks, ranks, name, partition).work(method, count)
            cells.append(f"{name} {ranks * (1 - make_schedule(name, work).idle_share):.2f}")
        print(f"{title}, {ranks} ranks, {count} micro-batches:", " | ".join(cells), flush=True)


def main():
    equal_stages()
    print("\nThe layouts of Lim et al. (2022), cut by counted operations (times layer-wise model parallelism)")
    for backbone in ("vit_large_patch16_224", "vit_huge_patch14_224"):
        real_networks(f"MoCo v3 on {backbone}", 16, method="moco", backbone=backbone)
    with tempfile.TemporaryDirectory() as teacher:  # Its operations do not depend on its weights.
        architecture = Architecture("vit_large_patch16_224")
        preprocessing = Preprocessing((224, 224), (0.5,) * 3, (0.5,) * 3)
        write_timm_folder(Path(teacher), architecture, architecture.create().state_dict(), preprocessing)
        real_networks("ViT-L/16 into ResNet-152", 8, method="distill", backbone="resnet152", teacher=teacher)


if __name__ == "__main__":
    main()
