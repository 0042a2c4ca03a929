"""Voxelwise VAE representations of brain scans, and cross-validated scores of what they predict."""

__version__ = "0.3.0"

import lazy_loader

# Names load on first use, so that `import gpuvae` and `gpuvae --help` stay quick.
# __init__.pyi lists them, for lazy_loader and for type checkers.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
