"""Holds `materialize` to `from_pretrained` on each class of transformers with conversion rules.

    python -m tests.weights.every_class [PATTERN]

It takes one class for each set of rules, and builds it small. It downloads nothing.
"""

import os
import re
import sys
import tempfile
import warnings
from collections import Counter

import shapesafe
from tests.weights.architectures import compare, save_random, small_config


def classes():
    """Each class that the rules name, and for each type of model its class with the most parts."""
    from transformers import conversion_mapping
    from transformers.models.auto import modeling_auto as auto

    heads = "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "OBJECT_DETECTION", "IMAGE_CLASSIFICATION"
    tables = [getattr(auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in heads]
    names = set()
    for key in conversion_mapping._build_checkpoint_conversion_mapping().keys() - {"legacy"}:
        found = next((x[key] for x in (*tables, auto.MODEL_MAPPING_NAMES) if key in x), key)
        names.add(found if isinstance(found, str) else found[0])
    return sorted(names)


def verdict(name):
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        try:
            kind = getattr(transformers, name)
            save_random(kind, small_config(kind), folder)
            _, info = kind.from_pretrained(folder, output_loading_info=True)
        except Exception as error:
            return "not built", type(error).__name__
        if info["missing_keys"] or info["unexpected_keys"]:
            return "not built", "the library does not load what it saved"
        try:
            found = compare(kind, folder)
        except (shapesafe.MaterializeError, shapesafe.LoadWarning) as error:
            return "refused", str(error)[:400]
    return ("different", f"{len(found)}: {found[:3]}") if found else ("exact", "")


def main():
    os.environ["HF_HUB_OFFLINE"] = "1"
    import transformers

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    counts = Counter()
    for name in filter(re.compile("".join(sys.argv[1:])).search, classes()):
        result, detail = verdict(name)
        counts[result] += 1
        print(name, result, detail, flush=True)
    print(f"transformers {transformers.__version__}:", dict(counts))
    return int(counts["different"] > 0 or counts["refused"] > 0.02 * counts["exact"])


if __name__ == "__main__":
    raise SystemExit(main())
