"""Asks a model's own library how it loads. Each library has one file, and no table is copied."""

from ..model.slots import Modules, class_if_imported
from .library import Library


def libraries_of(modules: Modules) -> tuple[Library, ...]:
    """One for each outermost module that a library made."""
    transformer = class_if_imported("transformers.modeling_utils", "PreTrainedModel")
    diffuser = class_if_imported("diffusers.models.modeling_utils", "ModelMixin")
    found: list[Library] = []
    for prefix, module in modules if transformer or diffuser else ():
        if found and prefix.startswith(found[-1].prefix):
            continue
        if isinstance(module, transformer):
            from .transformers import Transformers

            found.append(Transformers(prefix, module))
        elif isinstance(module, diffuser):
            from .diffusers import Diffusers

            found.append(Diffusers(prefix, module))
    return tuple(found)
