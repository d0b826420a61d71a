"""Whether an instance generates, embeds or ranks, and refusals of what its model cannot do."""

from typing import NoReturn

from placement.config.catalogue.schema import Task
from serve_apps.apis import APIS
from serve_apps.engines.interface import EngineOrder, Unsupported


def task_of(order: EngineOrder) -> Task:
    return order.spec.task_for(order.files.shape)


def refuse_other_task(order: EngineOrder, route: str) -> None:
    task, wanted = task_of(order), APIS[route].task
    if wanted not in (None, task):
        mend = f"List it under another name with `task: {wanted}`"
        if wanted == "generate" and order.files.shape.encoder:
            mend = "Choose a model that generates text"
        raise Unsupported(
            f"{order.placement.model} has `task: {task}`, so it does not answer {route}. {mend}."
        )


def refuse_tools(order: EngineOrder) -> NoReturn:
    raise Unsupported(
        f"The chat template of {order.placement.model} has no place for `tools`, so the model "
        "would never see them. Choose a model that was trained for tools, or give this one a "
        "template that has them."
    )
