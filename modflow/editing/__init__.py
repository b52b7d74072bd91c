"""Passes over a traced graph that give a new module. They need the model, unlike the questions."""
