"""The HTTP endpoints, one module per feature. Each route states its public `operation_id`."""
