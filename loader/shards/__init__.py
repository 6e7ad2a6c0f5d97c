"""The stored format: manifest, blocks, and reading them back. docs/format.md defines it."""
