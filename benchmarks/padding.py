"""Times `skip_padding` on two pretrained models, and on kinds of model that gain less.

It downloads the two, and takes about a quarter of an hour on two cores.
"""

from dataclasses import replace
from functools import partial
from unittest import mock

import torch
from transformers import AutoModel, AutoModelForTokenClassification

from shapesafe import skip_padding, unpatch
from shapesafe._cli.bench.case import Case
from shapesafe._cli.bench.harness import peak_bytes
from shapesafe._cli.bench.suites.padding import (
    BATCH,
    batch_of,
    from_config,
    in_four,
    inference,
    lengths_of,
    model_pair,
    outputs_of,
    race_passes,
)
from shapesafe._models.skip_padding import forward_pass

PRETRAINED = {
    "bert-base-NER": partial(
        AutoModelForTokenClassification.from_pretrained, "dslim/bert-base-NER"
    ),
    "all-MiniLM-L6-v2": partial(
        AutoModel.from_pretrained, "sentence-transformers/all-MiniLM-L6-v2"
    ),
}
SMALL = {
    "num_hidden_layers": 4,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "intermediate_size": 2048,
    "vocab_size": 1000,
}
OTHERS = {
    "Llama": partial(from_config, "llama", **SMALL),
    "BERT, eager attention": partial(from_config, "bert", attn_implementation="eager", **SMALL),
    "DeBERTa": partial(
        from_config,
        "deberta-v2",
        relative_attention=True,
        pos_att_type=["c2p", "p2c"],
        position_buckets=256,
        **SMALL,
    ),
    "Mixtral": partial(from_config, "mixtral", **SMALL),
    "BERT, 64 wide": partial(
        from_config, "bert", **SMALL | {"hidden_size": 64, "intermediate_size": 256}
    ),
}


def whole_job(settings, build, lengths):
    """Time a job of `BATCH` rows at a time, from the call of `skip_padding` on, checks included."""
    ours, padded = model_pair(settings, build, trains=False)
    batches = [(*batch_of(each, settings.device), each) for each in lengths.split(BATCH)]

    @torch.inference_mode()
    def job(model):
        return [outputs_of(model, ids, mask) for ids, mask, _ in batches]

    @torch.inference_mode()
    def job_in_four():
        return [in_four(padded, *batch) for batch in batches]

    def agree(found, expected):
        masks = [mask.bool() for _, mask, _ in batches]
        triples = zip(found, expected, masks, strict=True)
        return all(torch.allclose(a[real], b[real], 1e-3, 1e-3) for a, b, real in triples)

    calls = {
        ("skip_padding", "ours"): lambda: job(skip_padding(unpatch(ours))),
        ("padded", "peer"): partial(job, padded),
        ("sorted, in four", "peer"): job_in_four,
    }
    return race_passes(settings, calls, agree)


def training(settings, build, lengths):
    """Time forward, backward and a step of SGD. The peak memory is that of the activations."""
    ours, padded = model_pair(settings, build, trains=True)
    ids, mask = batch_of(lengths, settings.device)

    def loss_of(model):
        return outputs_of(model, ids, mask)[mask.bool()].square().mean()

    def step(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        (loss := loss_of(model)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    models = {("skip_padding", "ours"): ours, ("padded", "peer"): padded}
    calls = {key: partial(step, m) for key, m in models.items()}
    # The two draw their dropout differently.
    timings = race_passes(settings, calls, lambda a, b: torch.allclose(a, b, rtol=0.1))
    peaks = [peak_bytes(partial(loss_of, model), settings.device) for model in models.values()]
    return [*(replace(t, peak_bytes=n) for t, n in zip(timings, peaks, strict=False)), *timings[2:]]


def declining(settings):
    """Time a call that a fast GPU would leave padded, on BERT's layers with almost no width."""
    build = partial(from_config, "bert", hidden_size=12, intermediate_size=8, vocab_size=1000)
    with (
        mock.patch.object(forward_pass, "_ALWAYS_PAYS", ()),
        mock.patch.object(forward_pass, "flops_of", lambda device, dtype: 1e14),
    ):
        return inference(settings, build, lengths_of(4, 20), others=False)


def cases(settings):
    def case(name, group, measure, *args):
        return Case(name, group, 0, partial(measure, settings, *args))

    for name, build in PRETRAINED.items():
        for width in 64, 128, 512:
            yield case(
                f"{name}, {BATCH}x{width}", "inference", inference, build, lengths_of(BATCH, width)
            )
        for width in 64, 128:  # Padded, BERT's step at 512 holds over 30 GB.
            yield case(
                f"{name}, {BATCH}x{width}", "training", training, build, lengths_of(BATCH, width)
            )
        for title, lengths in {"no padding, 8x32": [32] * 8, "2x12": [12, 5]}.items():
            yield case(
                f"{name}, {title}",
                "nothing to skip",
                inference,
                build,
                torch.tensor(lengths),
                False,
            )
    for width in 64, 128:
        jobs = {
            "one batch": lengths_of(BATCH, width),
            "four batches": lengths_of(4 * BATCH, width),
            "four sorted batches": lengths_of(4 * BATCH, width).sort().values,
        }
        for title, lengths in jobs.items():
            name = f"all-MiniLM-L6-v2, {title} of {BATCH}x{width}"
            yield case(name, "whole job", whole_job, PRETRAINED["all-MiniLM-L6-v2"], lengths)
    yield case("BERT, 12 wide, 4x20", "declining", declining)
    for name, build in OTHERS.items():
        group = "mixture of experts" if name == "Mixtral" else "other models"
        yield case(f"{name}, {BATCH}x128", group, inference, build, lengths_of(BATCH, 128))
