"""Builds kernels/cpu into one shared library for each instruction set, with zig's C compiler.

This package also runs while ntx-gds is being installed. So it may import only the standard library,
the build requirements in pyproject.toml, and modules of ntx_gds that need no more than those.
"""
