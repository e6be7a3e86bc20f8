"""The segmentation probe: a linear head on a model's frozen grids, scored on held-out masks."""

from dataclasses import dataclass

from tutee.data.windows import Windows
from tutee.evaluation.confusion import confusion, overlaps
from tutee.evaluation.knn import TrainingScore
from tutee.evaluation.scores import HeldOut
from tutee.features.backbone import Backbone
from tutee.features.extractor import Extractor
from tutee.features.network import DENSE
from tutee.features.placement import Placement
from tutee.system import terminal
from tutee.tasks.masks.head_fitter import HeadFitter
from tutee.tasks.masks.images import MaskedParts
from tutee.tasks.masks.segmenting import segment
from tutee.tasks.masks.table import MaskComparison, MaskOverlaps
from tutee.tasks.masks.window_features import WindowFeatures
from tutee.tasks.probe_table import Contender, Role


@dataclass
class MaskProbe:
    """The images and masks, which are the same for every model."""

    parts: MaskedParts
    seed: int
    unreadable: dict[str, str]
    aside: float = 0.0
    """The share of the training groups that gives a score of its own, and that the head does not see."""

    def measure(
        self, role: Role, name: str, backbone: Backbone, windows: Windows, placement: Placement, held_out: bool = True
    ) -> MaskOverlaps:
        """Fit the head, and with `held_out` also segment the held-out images."""
        backbone = backbone.showing_all(windows.size)
        extractor = Extractor(backbone, placement, DENSE)
        reading = (backbone.preprocessing, windows, placement.workers, self.unreadable)
        train = self.parts.train._replace(strict=False)
        val = self.parts.val._replace(strict=False) if self.parts.val and held_out else None
        total = len(train.numbers) + (len(val.numbers) if val else 0)

        with terminal.counting(f"Segmenting with {name}", total) as advance:
            features = WindowFeatures.of(extractor, train.windowed(*reading), advance)
            head, miou = HeadFitter(features, self.parts.survey, self.seed, placement.device).probe(self.aside)
            found = MaskOverlaps(**Contender.of(role, name, backbone).identity(), training=TrainingScore(miou))
            if val is None:
                return found
            for image, predicted in segment(extractor, head, val.windowed(*reading)):
                counts = confusion(image.classes, predicted.classes, len(val.code.values))
                found.images.append(image.number)
                found.overlaps.append(overlaps(counts).tolist())
                advance(1)
        return found

    def compare(self, models: list[MaskOverlaps]) -> MaskComparison:
        assert self.parts.val
        val = self.parts.val.source
        held_out = HeldOut(val.groups(), val.twinned())
        return MaskComparison.of(models, held_out, self.parts.survey.code.names, len(self.parts.train.numbers))
