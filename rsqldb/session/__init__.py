"""Sessions and the execution of scripts. A script is checked whole on a copy of the catalog, and only then run."""
