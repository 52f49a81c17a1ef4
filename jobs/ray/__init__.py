"""The executor that runs stages on Ray workers."""
