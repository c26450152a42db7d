"""Turns a study's scores into intervals and a verdict."""
