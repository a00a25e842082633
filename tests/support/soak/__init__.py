"""The parts of tests/test_soak.py."""
