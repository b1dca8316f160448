"""The hook that logs a run's progress and its learning curve."""

from typing import Any

from mmengine.hooks import LoggerHook
from mmengine.runner import Runner
from mmseg.registry import HOOKS

_MIN_RECORD_COUNT = 10


@HOOKS.register_module()
class SceneLoggerHook(LoggerHook):
    """mmengine's logger, which also logs the last iteration and ten or more of a short run."""

    interval: int

    def before_train(self, runner: Runner) -> None:
        self._train_interval = min(self.interval, max(runner.max_iters // _MIN_RECORD_COUNT, 1))
        if self._train_interval < self.interval:  # A longer moving average would flatten the curve.
            processor = runner.log_processor
            processor.window_size = min(processor.window_size, self._train_interval)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        configured_interval = self.interval  # Validation uses it too.
        self.interval = 1 if self.is_last_train_iter(runner) else self._train_interval
        super().after_train_iter(runner, batch_idx, data_batch, outputs)
        self.interval = configured_interval
