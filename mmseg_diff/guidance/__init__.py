"""Updating a model's probabilities with an old map and with a user's corrections."""
