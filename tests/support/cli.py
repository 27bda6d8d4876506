"""Runs the command in this process, which saves importing torch again."""

import sys
from dataclasses import dataclass

import pytest

from hpu_runtime.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str


def run_cli(capsys, *arguments):
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit_:
        patch.setattr(sys, "argv", ["hpu-runtime", *map(str, arguments)])
        main()
    code, (out, err) = exit_.value.code, capsys.readouterr()
    return Outcome(1, out, err + code) if isinstance(code, str) else Outcome(code or 0, out, err)
