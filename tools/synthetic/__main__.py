"""Runs `python -m tools.synthetic`."""

from tools.synthetic.write import main

main()
