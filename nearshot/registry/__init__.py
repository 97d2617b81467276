"""A library's models: their registration, roles, weights and exports."""
