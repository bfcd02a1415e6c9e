"""Runs a task's image, Dockerfile or Compose file in sandboxes, for the evaluation frameworks.

`load_compose` reads a project, `prepare` builds its images, and the result starts any number of copies.
"""

from space.integrations.environments.mounts import SHARED_DIRECTORY
from space.integrations.environments.options import Options
from space.integrations.environments.prepared import Prepared, prepare, warn_once
from space.integrations.environments.project import Project, load_compose
from space.integrations.environments.running import Running
from space.integrations.environments.service import FileTooLarge, Service, ServiceDown, UnknownUser
from space.integrations.environments.specs import ServiceSpec

__all__ = [
    "SHARED_DIRECTORY",
    "FileTooLarge",
    "Options",
    "Prepared",
    "Project",
    "Running",
    "Service",
    "ServiceDown",
    "ServiceSpec",
    "UnknownUser",
    "load_compose",
    "prepare",
    "warn_once",
]
