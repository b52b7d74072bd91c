"""Measurements, and the independent checks that the tests share."""
