from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from mmseg_diff.engine import SceneLoggerHook


@pytest.mark.parametrize(
    "max_iters, expected_steps, expected_window_size",
    [
        (1, [1], 1),
        (3, [1, 2, 3], 1),
        (45, [*range(4, 45, 4), 45], 4),
        (520, [*range(50, 501, 50), 520], 50),
    ],
)
def test_logged_iterations(max_iters, expected_steps, expected_window_size):
    runner = SimpleNamespace(
        max_iters=max_iters,
        train_dataloader=range(10**6),
        logger=Mock(),
        visualizer=Mock(),
        log_processor=Mock(window_size=50, get_log_after_iter=lambda *arguments: ({}, "")),
    )
    hook = SceneLoggerHook(interval=50)
    hook.json_log_path = None
    hook.before_train(runner)
    for index in range(max_iters):
        runner.iter = index
        hook.after_train_iter(runner, index)
    steps = [call.kwargs["step"] for call in runner.visualizer.add_scalars.call_args_list]
    assert steps == expected_steps
    assert (runner.log_processor.window_size, hook.interval) == (expected_window_size, 50)
