"""Training Medusa heads on a frozen model."""
