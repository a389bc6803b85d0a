"""The posterior of a model with group-level terms."""
