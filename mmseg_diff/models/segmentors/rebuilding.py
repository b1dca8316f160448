"""Rebuilding a model, which mmseg's tools have already built, from a checkpoint's record."""

from copy import deepcopy
from typing import Any, Self, override

from mmengine.config import ConfigDict
from mmengine.model import BaseModel
from mmengine.registry import DefaultScope
from mmseg.registry import MODELS

from mmseg_diff.errors import FileError
from mmseg_diff.models.record import RECORD_KEY
from mmseg_diff.models.record_merge import check_bands, list_differences, merge_record


class ShapeMismatchError(RuntimeError):
    """A checkpoint's tensor, named in ``args``, does not fit the model."""

    def __str__(self) -> str:
        return (
            f"The checkpoint's {self.args[0]} has another shape than the config's. Use the config "
            "that it was trained with, which its run keeps as TIME/vis_data/config.py."
        )


class RebuildableModel(BaseModel):
    """A model that keeps its constructor's arguments, and loads the network of a record."""

    _config: dict[str, Any]

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        model = super().__new__(cls)
        positional = dict(zip(["bands"], arguments, strict=False))
        vars(model)["_config"] = deepcopy({"type": cls.__name__, **positional, **options})
        return model

    @override
    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: dict[str, Any], *arguments: Any
    ) -> None:
        """mmseg's ``init_model`` would only warn of a mismatch, and keep random weights."""
        if RECORD_KEY in metadata:
            self._rebuild_from_record(*metadata[RECORD_KEY])
        for name, tensor in self.state_dict(prefix=prefix).items():
            if name in state_dict and state_dict[name].shape != tensor.shape:
                raise ShapeMismatchError(name)
        super()._load_from_state_dict(state_dict, prefix, metadata, *arguments)

    def _rebuild_from_record(self, stored: dict[str, Any], path: str) -> None:
        """Reinitialise in place as the network of the checkpoint that mmseg is loading."""
        config = merge_record(self._config, stored, path)
        if not self.is_init:
            check_bands(self.bands, stored, path)
        if not list_differences(self._config, config):
            return
        if self.is_init:  # A runner is training, and its optimiser holds the parameters.
            raise FileError(
                path,
                "holds another network than the config's, and mmengine's runner cannot "
                'rebuild it for training. Set runner_type="SceneRunner", or use mmseg-diff train.',
            )
        device, training, options = self.device, self.training, ConfigDict(config)
        with DefaultScope.overwrite_default_scope("mmseg"):
            segmentor_type = MODELS.get(options.pop("type"))
            if not issubclass(segmentor_type, RebuildableModel):
                raise FileError(path, f"holds a {config['type']}. Use its own config.")
            self.__class__, self._config = segmentor_type, config
            segmentor_type.__init__(self, **options)
        self.to(device).train(training)
