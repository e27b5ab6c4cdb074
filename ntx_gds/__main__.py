"""Runs the command line as `python -m ntx_gds`."""

from ntx_gds.cli.app import main

main()
