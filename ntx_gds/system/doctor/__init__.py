"""`collect` reads a machine into `Facts`, `record` stores them, and `verdict.diagnose` judges them anywhere."""
