"""Model files of earlier formats, which every release must open.

``fixtures/format_N.json`` was written by the release that introduced format N, and never changes.
For some tiny models it holds the record, each tensor's name and shape, and that release's output.
The tensors' values come from a random stream that NumPy has frozen.
"""

import json
from pathlib import Path

import numpy as np
import torch

from mmseg_diff.engine.model_file import load_model


def read_fixture(version):
    return json.loads((Path(__file__).parent / f"fixtures/format_{version}.json").read_text())


def write_model(path, entry):
    generator, weights = np.random.RandomState(0), {}
    for name, shape in entry["shapes"].items():
        values = generator.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        if len(shape) == 1:
            values = 0.1 * values + name.endswith(("weight", "running_var", "gamma"))
        weights[name] = torch.tensor(values).float()
    weights["window_size"] = torch.tensor([64, 64])
    torch.save({"state_dict": weights, "mmseg_diff": entry["record"]}, path)
    return path


def compute_probabilities(path, device="cpu"):
    """The float32 output for a fixed scene, at every 16th pixel."""
    model = load_model(path, device, tuned=False).segmentor
    scene = torch.from_numpy(np.random.RandomState(1).uniform(0, 200, (4, 64, 80)))
    return model.predict([scene])[0].seg_logits.data.exp()[:, ::16, ::16]
