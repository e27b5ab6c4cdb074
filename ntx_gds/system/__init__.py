"""Probes, diagnoses and patches the machine that ntx-gds runs on."""
