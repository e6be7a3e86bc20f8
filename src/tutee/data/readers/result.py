"""What a reader finds out about the files of its layout."""

from dataclasses import dataclass, field, replace

from tutee.data.sources.source import MaskSource
from tutee.data.words import Role


@dataclass(frozen=True)
class ReaderResult:
    """A reader fills in the fields that its layout has. Images are given by their numbers in the catalogue."""

    masks: dict[int, MaskSource] = field(default_factory=dict)
    """The mask of each picture that has one."""
    mask_files: set[int] = field(default_factory=set)
    """The images that those masks are made of."""
    lone_masks: set[int] = field(default_factory=set)
    """The images that are masks, and belong to no picture."""
    left_out: dict[str, set[int]] = field(default_factory=dict)
    """Further images that are not used, under a reason that completes "Left out, ..."."""
    refusal: str | None = None
    """Why the masks cannot be trusted, if they cannot."""
    documents: set[str] = field(default_factory=set)
    """The paths of the other files that the reader has used, such as annotations and lists."""
    parts: dict[int, Role] = field(default_factory=dict)
    """The part that a picture is in, where the layout says more than the folders' names do."""
    labels: dict[int, str] = field(default_factory=dict)
    """The class of each picture, likewise."""
    boxes: dict[int, str] = field(default_factory=dict)
    """Where each picture's boxes are, as a cell that `data.boxes.reading` takes."""
    folders_are_classes: bool = True
    """Whether the names of folders may serve as labels."""
    builds_on_mask_files: bool = False
    """Whether this began as the result of `find_mask_files`, so that the notices about those files apply."""
    reader: str = ""
    """The reader's name, which `read_layout` fills in."""

    @property
    def explained(self) -> set[int | str]:
        """The files other than pictures that the reader has a use or a reason for."""
        files: set[int | str] = set(self.documents)
        return files.union(self.mask_files, self.lone_masks, *self.left_out.values())

    def with_masks_of(self, other: "ReaderResult") -> "ReaderResult":
        """Return this result with everything about its masks taken from another."""
        return replace(
            self,
            masks=other.masks,
            mask_files=other.mask_files,
            lone_masks=other.lone_masks,
            left_out=other.left_out,
            refusal=other.refusal,
        )
