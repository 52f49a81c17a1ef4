"""The run on disk: manifest, writer, reader."""
