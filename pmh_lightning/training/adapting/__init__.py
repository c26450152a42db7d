"""What ``PMHCallback(unlabelled=deployment)`` does beside the penalty, to suit a model to that deployment."""
