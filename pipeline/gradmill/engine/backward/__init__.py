"""The one backward pass, and the pieces that it makes of each parameter's gradient."""
