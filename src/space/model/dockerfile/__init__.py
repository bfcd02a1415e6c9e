"""Dockerfiles, read as BuildKit reads them and turned into steps to take."""

from space.model.dockerfile.stages import Dockerfile, Stage, parse
from space.model.dockerfile.steps import CopyStep, ImageConfig, MakeDirectoryStep, Plan, RunStep, Step

__all__ = [
    "CopyStep",
    "Dockerfile",
    "ImageConfig",
    "MakeDirectoryStep",
    "Plan",
    "RunStep",
    "Stage",
    "Step",
    "parse",
]
