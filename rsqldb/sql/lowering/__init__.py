"""Lowering: from an optimized plan to the engine's topology. Every choice has been made, and stands in the plan.

A stored plan must always lower to operators with the same state, in the same order.
"""
