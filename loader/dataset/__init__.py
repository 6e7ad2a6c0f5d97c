"""The table of positions, and how it is stored. docs/format.md defines the stored format."""
