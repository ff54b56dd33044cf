"""The build command."""

from __future__ import annotations

from argparse import Namespace

from torchdag.errors import RunError
from torchdag.kernels import extension
from torchdag.kernels.build import Recipe, cpu_recipe, cuda_recipe
from torchdag.kernels.cache import install_library


def build(args: Namespace) -> None:
    """Build the C++ extension now instead of on first use, and show where it is."""
    recipes = {"CPU": cpu_recipe(extension.SOURCE_FOLDER), **_cuda_recipes(args.cuda)}
    for title, recipe in recipes.items():
        try:
            library = install_library(recipe)
        except (OSError, RuntimeError) as error:
            raise RunError(f"The {title} library could not be built: {error}") from error
        print(f"{title}: {library}", flush=True)


def _cuda_recipes(capabilities: list[tuple[int, int]] | None) -> dict[str, Recipe]:
    """One for each compute capability, because a machine looks for the library that has just its own."""
    if capabilities is None:
        return {}
    folder = extension.SOURCE_FOLDER
    try:
        named = {f"CUDA {major}.{minor}": cuda_recipe(folder, [(major, minor)]) for major, minor in capabilities}
        return named or {"CUDA": cuda_recipe(folder)}
    except RuntimeError as error:
        raise RunError(
            f"The CUDA library cannot be built: {error}. It needs a CUDA build of torch, and either a GPU or the "
            "compute capabilities to build for, as in --cuda 8.0,9.0."
        ) from error
