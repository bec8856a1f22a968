"""What every package needs: errors, paths, manifests, pins and the base of the settings."""
