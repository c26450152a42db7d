"""One LightningCLI config for each task."""
