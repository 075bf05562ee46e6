"""Merge a sharded checkpoint into one file in DDP's format: `python -m lightning_pp.merge FOLDER FILE`."""

import argparse
import sys
from pathlib import Path

import torch

from lightning_pp.checkpoint import files
from lightning_pp.errors import PipelineError

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m lightning_pp.merge", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("file", type=Path)
    parser.add_argument(
        "--trust", action="store_true", help="load with weights_only=False, for objects of your own classes"
    )
    arguments = parser.parse_args()
    if arguments.file.exists():
        sys.exit(f"{arguments.file} exists already. Choose another name.")
    try:
        checkpoint = files.materialized(files.read(arguments.folder, weights_only=not arguments.trust))
    except (PipelineError, FileNotFoundError) as error:
        sys.exit(str(error))
    with files.replacing(arguments.file) as partial:
        torch.save(checkpoint, partial)
