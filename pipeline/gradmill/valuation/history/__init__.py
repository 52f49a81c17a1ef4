"""The versions of a valuation that is run again and again."""
