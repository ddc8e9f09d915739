"""The one interface between the loops and a model, and the ways for a model to meet it."""
