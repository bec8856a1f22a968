"""What the stages share, in packages by subject. docs/development.md has the map."""

from stages.core.compat import finder

finder.install()
