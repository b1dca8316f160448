custom_imports = dict(imports=["mmseg_diff.plugin"])
default_scope = "mmseg"
runner_type = "SceneRunner"
randomness = dict(seed=0)
env_cfg = dict(
    cudnn_benchmark=True,
    mp_cfg=dict(mp_start_method="fork", opencv_num_threads=0),
    # Without GPUs, the runner uses gloo. Ranks wait for the longest scene, up to timeout seconds.
    dist_cfg=dict(backend="nccl", timeout=86400),
)
# No checkpoint is chosen by its score: most benchmarks have only test scenes to score on.
default_hooks = dict(
    logger=dict(type="SceneLoggerHook", interval=50, log_metric_by_epoch=False),
    checkpoint=dict(type="CheckpointHook", by_epoch=False, interval=1000, max_keep_ckpts=2),
    visualization=dict(type="SceneVisualizationHook"),
    scene=dict(type="SceneHook"),
)
log_processor = dict(by_epoch=False, window_size=50)
visualizer = dict(
    type="SegLocalVisualizer", name="visualizer", vis_backends=[dict(type="LocalVisBackend")]
)
