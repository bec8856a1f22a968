"""What the stages share, in packages by subject. docs/development.md has the map."""
