"""Plans what `from_pretrained` does besides filling tensors: the mode, and generation settings."""

from ..model.slots import PARAMETER
from .plan import LOADED, Plan
from .spellings import unwrapped


def ask_libraries(plan: Plan) -> Plan:
    if plan.checkpoint is None or not plan.libraries:
        return plan
    loaded = [choice.slot.name for choice in plan.choices if choice.origin == LOADED]
    filled = [x for x in plan.libraries if any(name.startswith(x.prefix) for name in loaded)]
    # A folder's settings describe one model.
    settings = [(x.module, x.settings_in(plan.checkpoint.folders)) for x in filled]
    settings = [(module, found) for module, found in settings if found]
    if len(settings) == 1:
        module, found = settings[0]
        new = [(module, name, value) for name, value in found.items()]
        plan = plan._replace(attributes=(*plan.attributes, *new))
    return plan._replace(ends_in_eval_mode=is_for_inference(plan))


def is_for_inference(plan: Plan) -> bool:
    """True for a library's meta model, unless a new head or checkpointing shows it will train."""
    if not plan.libraries or unwrapped(plan.libraries[0].prefix) or plan.options.init:
        return False
    on_meta = [slot.is_meta for slot in plan.inventory.slots if slot.places[0].kind == PARAMETER]
    return 2 * sum(on_meta) > len(on_meta) and not any(
        vars(module).get("gradient_checkpointing") or "_checkpoint_wrapped_module." in prefix
        for prefix, module in plan.inventory.modules
    )
