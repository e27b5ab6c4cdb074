"""Diagnoses which read path a machine gets, and what blocks GPUDirect Storage there.

`collect` reads a machine into `Facts` through the `read_*` modules, and `record` stores them.
`verdict.diagnose` judges them, on any machine, through the `check_*` modules.
"""
