"""The training step, stages, schedules, checkpoints and parallel jobs.

The public function `chain.train` has this package's name, and importing any module of the package binds that
name to the package. So the package itself is callable, as `chain.train.pipeline.train`.
"""

import importlib
import sys
import types
from typing import Any


class _CallablePackage(types.ModuleType):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return importlib.import_module("chain.train.pipeline").train(*args, **kwargs)


sys.modules[__name__].__class__ = _CallablePackage
