"""Patches of other libraries, each with its reason. Importing this package imports none of them."""
