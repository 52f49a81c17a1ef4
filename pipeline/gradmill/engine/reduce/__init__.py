"""Reducers turn pieces into rows of output. Each form of output has one file here."""
