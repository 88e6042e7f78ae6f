"""Deployments by `rsqldb submit`: what each has created, what is left over from it, and the plan of a dry run."""
