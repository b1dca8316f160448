"""The private API of mmengine and mmseg: where it is called, and that our overrides still apply."""

import ast
import inspect
import sys

from helpers import REPO

LIBRARIES = ("mmengine", "mmseg", "mmcv")


def is_private(name):
    return name.startswith("_") and not name.endswith("_")


def list_our_classes():
    modules = [module for name, module in sys.modules.items() if name.startswith("mmseg_diff.")]
    classes = {
        item for module in modules for item in vars(module).values() if isinstance(item, type)
    }
    return [item for item in classes if item.__module__.startswith("mmseg_diff.")]


def test_each_private_override_is_still_called_by_its_library(mmseg_scope):
    overrides = set()
    for subclass in list_our_classes():
        bases = [base for base in subclass.__mro__ if base.__module__.split(".")[0] in LIBRARIES]
        for name, method in vars(subclass).items():
            owner = next((base for base in bases if name in vars(base)), None)
            if not (is_private(name) and owner and inspect.isfunction(method)):
                continue
            overrides.add(name)
            assert getattr(method, "__override__", False), name
            assert any(f"self.{name}(" in inspect.getsource(base) for base in bases), name
            inspect.signature(method).bind(*inspect.signature(vars(owner)[name]).parameters)
    # An override that the library has renamed would be missing here.
    expected = {"_get_value", "_init_model_weights", "_init_decode_head", "_init_auxiliary_head"}
    assert overrides == {*expected, "_forward"}


def test_only_compat_reads_a_private_attribute_that_we_do_not_define():
    trees = {path: ast.parse(path.read_text()) for path in (REPO / "mmseg_diff").rglob("*.py")}
    nodes = [(path.name, node) for path, tree in trees.items() for node in ast.walk(tree)]
    defined = {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    attributes = [(name, node) for name, node in nodes if isinstance(node, ast.Attribute)]
    defined |= {node.attr for _, node in attributes if isinstance(node.ctx, ast.Store)}
    defined |= {node.id for _, node in nodes if isinstance(node, ast.Name)}
    foreign = {node.attr for name, node in attributes if name != "compat.py"} - defined
    # These belong to the standard library and to torch.
    allowed = {"_asdict", "_replace", "_exit", "_is_avx512_bf16_supported"}
    assert set(filter(is_private, foreign)) <= allowed
