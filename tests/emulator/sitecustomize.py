"""Loads the emulator's runtime as Python starts, so that a search for the NVIDIA driver finds it."""

import emulator_build

emulator_build.runtime()
