"""Writing predicted masks, one PNG for each image."""

from collections.abc import Sequence
from pathlib import Path

from tutee.data.images.formats import IMAGE_SUFFIXES
from tutee.data.masks.files import NAMES_FILE
from tutee.data.sources.source import Source
from tutee.system.errors import InputError
from tutee.system.outputs import OutputFolder
from tutee.tasks.answer_files import AnswerWriter, NumberedRows, picture_names


class MaskFolder(AnswerWriter):
    """Takes rows of a Pillow "mask" and the "names" of its values, which are empty where the classes have none."""

    noun = "masks"
    example = "masks/"

    def output(self, out: Path, model: str, overwrite: bool) -> OutputFolder:
        if out.suffix.lower() in (".csv", ".parquet", *IMAGE_SUFFIXES):
            raise InputError(f"a segmenter writes masks, so --out must be a folder, and {out} is named like a file")
        return OutputFolder(out, "predict", overwrite, reads=[model])

    def write(self, draft: Path, out: Path, images: Source, rows: NumberedRows, names: Sequence[str]) -> None:
        files = picture_names(images)
        for number, row in rows:
            file = draft / files[number]
            file.parent.mkdir(parents=True, exist_ok=True)
            row["mask"].save(file)
            # Named classes are listed beside their masks, so that `--masks` reads them back.
            listing = file.with_name(NAMES_FILE)
            if row["names"] and not listing.exists():
                listing.write_text("".join(f"{name}\n" for name in row["names"]), encoding="utf-8")
