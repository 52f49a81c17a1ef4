"""What the columns of a table hold: ids, labels, numbers and images."""
