"""The methods that a study compares. Each is one ``Arm``, here or, if it needs a kind of data, in ``domains``."""
