"""The models that ``init --model`` offers, and the conversion of mmseg configs to baselines."""

from collections.abc import Iterator
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mmseg_diff.config_values import translate_config_errors
from mmseg_diff.errors import FileError

BASELINES = (
    "one-pass",
    "unetformer",
    "mobilenet",
    "pidnet",
    "ddrnet",
    "deeplabv3plus",
    "pspnet",
    "segformer",
    "segnext",
    "unet",
    "unetplusplus",
)
#: The models that keep their papers' augmentation.
PAPER_MODELS = ("pkdiff", "rndiff", "pmsdiff", "lulc-segnet")
#: The shipped config that each model's config for a data directory inherits from.
MODEL_BASES = {
    **{name: f"{name.replace('-', '_')}/folder.py" for name in ("pkdiff-fast", *PAPER_MODELS)},
    **{f"pkdiff-fast-{size}": f"pkdiff_fast/folder_{size}.py" for size in ("small", "large")},
    **{name: f"baselines/{name.replace('-', '_')}/folder.py" for name in BASELINES},
}
STOCK_SEGMENTORS = ("EncoderDecoder", "CascadeEncoderDecoder")

_MMDET_CAUSE = "is a mask classifier whose losses and assigners are MMDetection's"
#: mmseg's component types that cannot be baselines, each with the cause.
_UNSUPPORTED_TYPES = {
    "DepthEstimator": "estimates depth, not classes",
    "MultimodalEncoderDecoder": "classifies by text prompts and needs a CLIP text encoder",
    "MaskFormerHead": _MMDET_CAUSE,
    "Mask2FormerHead": _MMDET_CAUSE,
    "PointHead": "needs mmcv's compiled ops and has an inference procedure of its own",
}
_COMPILED_TYPES = ("CCHead", "PSAHead")


def _get_builtin_directory() -> Path:
    # mmengine's own "mmseg::" prefix fails on the fork, and upstream with a current setuptools.
    spec = find_spec("mmseg")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent / ".mim/configs"


def list_builtin_configs() -> dict[str, Path]:
    """Map the file stem of each of the installed mmseg's configs to its path."""
    return {path.stem: path for path in sorted(_get_builtin_directory().glob("[!_]*/*.py"))}


def is_builtin_config(path: Path) -> bool:
    return path.resolve().is_relative_to(_get_builtin_directory().resolve())


def find_config(config: str | Path, other_names: tuple[str, ...] = ()) -> Path:
    """Resolve a file path, or the name of an mmseg config with optional directory and ``.py``.

    Args:
        other_names: Further names that the caller accepts, to suggest for a misspelt one.
    """
    if Path(config).is_file():
        return Path(config)
    relative_path = Path(f"{str(config).removesuffix('.py')}.py")
    name, builtin_configs = relative_path.name.removesuffix(".py"), list_builtin_configs()
    parts = relative_path.parts
    if name in builtin_configs and builtin_configs[name].parts[-len(parts) :] == parts:
        return builtin_configs[name]
    if (path := _get_builtin_directory() / relative_path).is_file():
        return path
    names = [*other_names, *builtin_configs]
    matches = sorted((candidate for candidate in names if candidate.startswith(name)), key=len)[:3]
    matches = matches or get_close_matches(name, names)
    raise FileError(
        config,
        "is neither a config file nor a known model name. "
        + (f"Did you mean {' or '.join(matches)}? " if matches else "")
        + (f"Our models are {', '.join(other_names)}. " if other_names else "")
        + f"mmseg's configs are in {_get_builtin_directory()}.",
    )


def walk_dicts(config: Any) -> Iterator[dict[str, Any]]:
    """Yield every dict in a nested config, parents first. The caller may modify each in place."""
    if isinstance(config, dict):
        yield config
        config = list(config.values())
    if isinstance(config, list | tuple):
        for item in config:
            yield from walk_dicts(item)


def read_stock_config(config: str | Path) -> dict[str, Any]:
    """Read an mmseg config as plain data, and raise if its model cannot be a baseline."""
    from mmengine.config import Config
    from mmengine.utils import import_modules_from_strings

    path = find_config(config)
    with translate_config_errors(path):
        settings = Config.fromfile(path, import_custom_modules=False).to_dict()
        _require_supported_model(settings.get("model") or {}, path)
        import_modules_from_strings(**settings.get("custom_imports") or {"imports": None})
    return settings


def _require_supported_model(model: dict[str, Any], path: Path) -> None:
    for type_name in (str(part.get("type")) for part in walk_dicts(model)):
        if cause := _UNSUPPORTED_TYPES.get(type_name):
            raise FileError(
                path, f"cannot be a baseline: its {type_name} {cause}. Choose another config."
            )
        # installation.py puts a placeholder without an origin where the extension is missing.
        if type_name in _COMPILED_TYPES and not getattr(find_spec("mmcv._ext"), "origin", None):
            raise FileError(
                path,
                f"cannot be a baseline: its {type_name} needs mmcv's compiled ops. "
                "Install an mmcv that has them, or choose another config.",
            )
    if model.get("type") not in STOCK_SEGMENTORS:
        raise FileError(
            path,
            f"has no model of the type {' or '.join(STOCK_SEGMENTORS)}. Pass another config.",
        )


def stock_model(config: str | Path, timm_weights: str | None = None) -> dict[str, Any]:
    """Return the ``model`` of an mmseg config, as a ``StockSegmentor``.

    Args:
        config: A file, or the name of one of the installed mmseg's configs.
        timm_weights: A timm model whose weights fit the backbone, in place of the config's own.
    """
    model = read_stock_config(config)["model"]
    model.pop("data_preprocessor", None)
    if model["type"] == "CascadeEncoderDecoder":
        del model["num_stages"]
        heads = model["decode_head"]
        class_count = heads[-1]["num_classes"]
        model["decode_head"] = {"type": "CascadeHead", "heads": heads, "num_classes": class_count}
    model.update(type="StockSegmentor", test_cfg={"overlap": 0.25, "blend": "taper"})
    if model["decode_head"].get("type") == "LightHamHead":
        # The head draws random numbers. At batch size 1, every window gets the same ones.
        model["test_cfg"]["batch_size"] = 1
    if is_builtin_config(find_config(config)):
        for part in walk_dicts(model):
            part.pop("class_weight", None)  # These describe the classes of mmseg's data set.
    if timm_weights:
        model["pretrained"] = None
        model["backbone"]["init_cfg"] = {"type": "TimmWeights", "model_name": timm_weights}
    return model
