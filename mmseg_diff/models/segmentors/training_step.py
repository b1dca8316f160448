"""The optimiser updates of one batch."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

from mmengine.model import BaseModel
from mmengine.optim import OptimWrapper
from torch import Tensor, nn

from mmseg_diff.compat import accumulates_gradients
from mmseg_diff.errors import ConfigError
from mmseg_diff.models.tuning.precision import autocast


def run_training_step(
    model: BaseModel,
    data: dict[str, Any],
    optim_wrapper: OptimWrapper,
    wrapper: nn.Module | None = None,
) -> dict[str, Tensor]:
    """Make each update of a ``SceneSegmentor`` on one batch, and return the mean logged values.

    Args:
        wrapper: The model's DDP wrapper, which must run the forward passes to share gradients.
    """
    module, update_count = wrapper or model, model.count_updates()
    if update_count > 1 and accumulates_gradients(optim_wrapper):
        raise ConfigError(
            "optim_wrapper.accumulative_counts",
            "is set, but a recipe that updates after each stage cannot accumulate gradients. "
            "Remove it.",
        )
    losses = model.iterate_losses(module, model.data_preprocessor(data, training=True))
    means: dict[str, Any] = {}
    for _ in range(update_count):
        try:
            with optim_wrapper.optim_context(module), autocast(model.device, model.tuned):
                total_loss, log_values = model.parse_losses(next(losses))
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise ConfigError(
                "train_dataloader.batch_size",
                "is too small: this model's batch norm needs a batch size of 2 or more. To save "
                "memory, lower train_dataloader.dataset.window_size.",
            ) from error
        with log_gradient_norm(optim_wrapper, log_values):
            optim_wrapper.update_params(total_loss)
        for name, value in log_values.items():
            means[name] = means.get(name, 0) + value.detach() / update_count
    return means


def log_gradient_norm(
    optim_wrapper: OptimWrapper, log_values: dict[str, Tensor]
) -> AbstractContextManager:
    """Add the norm to ``log_values`` as a tensor, which mmengine would copy to the host."""
    if not optim_wrapper.clip_grad_kwargs:
        return nullcontext()
    clip = optim_wrapper.clip_func

    def clip_and_log(*arguments: Any, **options: Any) -> None:
        if (norm := clip(*arguments, **options)) is not None:
            log_values[optim_wrapper.grad_name] = norm

    return patch.object(optim_wrapper, "clip_func", clip_and_log)
