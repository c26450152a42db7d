"""Ready-made tasks: a DataModule, a plain LightningModule and the shifts of each."""
