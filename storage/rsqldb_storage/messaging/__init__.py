"""Consumer groups, delays, transactions and look-ups: written once, above every engine."""
