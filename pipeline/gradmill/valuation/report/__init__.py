"""The HTML reports of scores and of an evaluation."""
