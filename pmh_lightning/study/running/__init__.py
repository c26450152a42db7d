"""Trains and scores a study's runs: the arms, the search and the launchers."""
