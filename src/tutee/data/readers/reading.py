"""What a reader makes of the files that it knows."""

from dataclasses import dataclass, field

from tutee.data.sources.source import MaskSource
from tutee.data.words import Role


@dataclass
class Reading:
    """Images are named by their numbers in the catalogue, and other files by their paths."""

    masks: dict[int, MaskSource] = field(default_factory=dict)
    """By picture."""
    mask_files: set[int] = field(default_factory=set)
    """The images that those are made of."""
    lone_masks: set[int] = field(default_factory=set)
    left_out: dict[str, set[int]] = field(default_factory=dict)
    """By the reason."""
    documents: set[str] = field(default_factory=set)
    parts: dict[int, Role] = field(default_factory=dict)
    """Where the layout says more than the folders' names do."""
    labels: dict[int, str] = field(default_factory=dict)
    boxes: dict[int, str] = field(default_factory=dict)
    """The file that holds each picture's boxes."""
    folders_are_classes: bool = True
    refusal: str | None = None
    """Why its masks cannot be trusted."""

    @property
    def explained(self) -> set[int | str]:
        """The files, other than pictures, that it has a use or a reason for."""
        return self.mask_files.union(self.lone_masks, self.documents, *self.left_out.values())  # type: ignore[arg-type]
