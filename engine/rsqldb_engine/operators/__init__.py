"""The stream operators. Each implements the hooks of `operator.Operator`, which the runtime calls in every step."""
