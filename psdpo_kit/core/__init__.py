"""What every command needs: errors, safe files, hashes, devices, manifests and video."""
