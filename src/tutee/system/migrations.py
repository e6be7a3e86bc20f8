"""Every format that tutee stores, with the steps from its first version to today's.

To change a format, write a function that turns a table of today's version into the new one, and append it to the
format's steps. That raises the version. Then add a sample to tests/fixtures/stored.

A new setting of the recipe changes the format of the settings. Its step fills in the value that does what runs did
before the setting existed, so that they do not take up its default when they resume.

A step is history. It works on plain tables, spells out its values, and imports nothing from the rest of tutee, so that
no later change of a default or a class can alter what an old file means.
"""

from tutee.system.stored import Format, Table

# The settings that came after the first release, at the values that do what runs did before they existed.
_SETTINGS_ABSENT_IN_1: dict[str, Table] = {
    "backbone": {"trained_blocks": "all", "freeze_statistics": False},
    "data": {
        "splits": True,
        "max_classes": 100_000,
        "max_compared": 300_000,
        "max_bands": 4096,
        "max_aspect": 10_000,
        "max_bytes": 2**32,
        "max_expansion": 200,
        "shuffle": "global",
        "lanes": 256,
        "window": 64,
    },
    "views": {"fit": "crop"},
    "optimizer": {
        "scaling": "linear",
        "warmup_from_zero": False,
        "cooldown": 0.3,
        "head_steps": 0,
        "head_lr_factor": 1.0,
        "layer_decay": 1.0,
        "lr_in_momentum": False,
        "clip_by": "tensor",
    },
    "runtime": {"deterministic": True},
    "monitor": {"select": False, "select_every": 0},
}


def _settings_1_to_2(settings: Table) -> None:
    # This chose among the rules for finding images. A run's own list of images does that now.
    settings.get("data", {}).pop("rules", None)

    if "method" not in settings:  # No run stored this file. A user wrote it, and left the rest to the defaults.
        return
    for section, absent in _SETTINGS_ABSENT_IN_1.items():
        settings[section] = absent | settings.get(section, {})

    method = settings["method"]
    if method.get("name") == "distill":
        method.setdefault("targets", "online")
        method.setdefault("target_dim", 128)
    if isinstance(method.get("code"), dict):  # The mask values of a segmenter that is being fine-tuned.
        method["code"] = {"labels": [], "ignored_labels": [], "instances": False} | method["code"]


def _one_supervised_method(settings: Table) -> None:
    """Fine-tuning had a method for each task. It is now one method, with the task's objective as an option."""
    tasks = {"classify": "classification", "segment": "segmentation"}
    method = settings.get("method", {})
    if method.get("name") not in tasks or "labels_checksum" not in method:  # The latter would be a user's own method.
        return
    task = tasks[method.pop("name")]
    settings["method"] = {"name": "supervised", "task": task, "objective": method}


def _settings_2_to_3(settings: Table) -> None:
    _one_supervised_method(settings)


def _settings_3_to_4(settings: Table) -> None:
    """SimCLR and inpainting have further terms. A run's start no longer competes at a second size.

    Videos were passed over.
    """
    if "dtype" in settings.get("data", {}) and "method" in settings:
        settings["data"].setdefault("frame_rate", 0.0)
    settings.get("monitor", {}).pop("resize_start", None)
    method = settings.get("method", {})
    if method.get("name") == "simclr" and "out_dim" in method:  # A user's own file leaves the rest to the defaults.
        settings["method"] = {"neighbours": 0, "own_views": 1, "anchor_weight": 0.0, "patch_share": 1.0} | method
    if method.get("name") == "inpaint" and "decoder_dropout" in method:
        method.setdefault("sketch_weight", 0.0)


def _run_1_to_2(run: Table) -> None:
    """Such a run has only its list of images, and held_out.json if it held out a share."""
    run["has_catalogue"] = False


def _run_2_to_3(run: Table) -> None:
    _one_supervised_method(run["request"])


def _run_3_to_4(run: Table) -> None:
    for settings in (run["request"], run.get("chosen", {})):
        settings.get("monitor", {}).pop("resize_start", None)


def _baselines_1_to_2(baselines: Table) -> None:
    """Each judge now has one list, whose entries hold both the held-out answers and the training score."""
    by_labels = baselines.pop("predictions", [])
    for start in baselines.pop("start_scores", []):
        entry = next((own for own in by_labels if own["role"] == "start" and own["size"] == start["size"]), None)
        if entry is None:  # Nothing was held out, so no table shows its name or its cost.
            entry = {"role": "start", "name": "", "size": start["size"], "gflop": 0.0, "parameters": 0}
            by_labels.append(entry)
        entry["training"] = start["score"]

    # The linear probe had another solver, whose answers would not be a fair match for today's.
    for entry in by_labels:
        entry.get("classes", {}).pop("linear", None)
    baselines["incomplete"] = bool(by_labels)

    by_masks = baselines.pop("masks", [])
    for entry in by_masks:
        entry["training"] = [entry.get("training", 0.0), 0.0]
    baselines["measurements"] = {"comparison": by_labels, "segmentation": by_masks}


def _baselines_2_to_3(baselines: Table) -> None:
    """Every model was read at its last depth alone."""
    for measured in baselines["measurements"].values():
        for entry in measured:
            entry["depths"] = 1


def _summary_1_to_2(summary: Table) -> None:
    if "comparison" in summary:
        return

    # The first release wrote no assessment.json, and filed the score of `--init` under "untrained".
    summary["has_assessment"] = False
    baselines = summary["baselines"]
    if summary["init"] and "untrained" in baselines:
        baselines["init"] = baselines.pop("untrained")


def _summary_2_to_3(summary: Table) -> None:
    """The whole change in the weights was kept, and no images were listed for labelling."""
    summary |= {"guarded": None, "to_label": None}


def _checkpoint_1_to_2(state: Table) -> None:
    """Version 1 had one file of tensors. Version 2 lists any number of them, each with its checksum."""
    state["parts"] = {"tensors.safetensors": state.pop("tensors_crc32")}


def _fit_1_to_2(fit: Table) -> None:
    """Such a folder has no record of the files that tutee wrote in it, and may still be fitted again."""
    fit["has_output_record"] = False


def _fit_2_to_3(fit: Table) -> None:
    """Every task's scores now have its main one under the same name."""
    if scores := fit.get("scores"):
        scores["score"] = scores["accuracy"] if scores.get("miou") is None else scores["miou"]


def _fit_3_to_4(fit: Table) -> None:
    """The model was compared with no other, and no images were listed for labelling."""
    fit |= {"description": "", "rivals": [], "to_label": None, "why_no_score": None}


def _head_1_to_2(head: Table) -> None:
    """The commonest class of the training images was not stored."""
    head.setdefault("commonest", None)


def _head_2_to_3(head: Table) -> None:
    """A classifier read the pooled feature alone."""
    if head["name"] == "classification":
        head["depths"] = []


# A training run.
RUN = Format((_run_1_to_2, _run_2_to_3, _run_3_to_4))
"""run.json."""
SETTINGS = Format((_settings_1_to_2, _settings_2_to_3, _settings_3_to_4))
"""config.toml, and the copies of it in run.json and in an alignment record."""
SUMMARY = Format((_summary_1_to_2, _summary_2_to_3))
"""summary.json."""
ASSESSMENT = Format()
"""assessment.json."""
CHECKPOINT = Format((_checkpoint_1_to_2,))
"""checkpoints/*/state.json."""
BASELINES = Format((_baselines_1_to_2, _baselines_2_to_3))
"""baselines.json."""
BEST_SCORE = Format()
"""best/*/score.json and earlier/*/score.json."""
STORED_TARGETS = Format()
"""The metadata of targets.safetensors."""
STORED_NEIGHBOURS = Format()
"""The metadata of neighbours.safetensors."""
DECODER = Format()
"""The metadata of decoder.safetensors."""
GALLERY = Format()
"""pictures/gallery.json."""
MODEL_COPY = Format()
"""models/*/copy.json."""

# The images of a run.
IMAGE_LIST = Format()
"""The first line of images.jsonl.gz."""
CATALOGUE = Format()
"""The first line of catalogue.jsonl.gz."""
HELD_OUT = Format()
"""held_out.json, which runs had before they had a catalogue. It is no longer written."""

# A fitted run.
FIT = Format((_fit_1_to_2, _fit_2_to_3, _fit_3_to_4))
"""fit.json."""
HEAD = Format((_head_1_to_2, _head_2_to_3))
"""The JSON under "task" in the metadata of head.safetensors."""
SEEN_IMAGES = Format()
"""The metadata of seen.safetensors."""

# Other outputs.
BACKBONE = Format()
"""The table "tutee" in a model folder's config.json."""
OWN_NETWORK = Format()
"""network.json in a model folder."""
ONNX_PREPROCESSING = Format()
"""The JSON under "preprocessing" in an ONNX graph's metadata."""
ALIGNMENT_RECORD = Format()
"""record.json."""
OUTPUT_RECORD = Format()
""".tutee in an output folder, and .NAME.tutee beside an output file."""
