"""What the callbacks, the study and the diagnosis share: the use of a nuisance on a model that the engine runs."""
