"""Acting on scores: choosing rows, and testing that choice by retraining."""
