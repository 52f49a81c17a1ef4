"""All that the engine knows of particular operations. A name that is not here takes the slow exact path."""
