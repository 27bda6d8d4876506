"""What `parity record` may replace. tests/parity has the rest."""

import torch
from safetensors.torch import load_file, save_file

from tests.support.cli import run_cli


def test_a_recording_does_not_replace_weights(capsys, tmp_path):
    weights = tmp_path / "model.safetensors"
    save_file({"weight": torch.ones(1)}, weights)
    outcome = run_cli(capsys, "parity", "record", tmp_path, "--output", weights)
    assert outcome.status == 1 and "name another --output" in outcome.err and "weight" in load_file(weights)
