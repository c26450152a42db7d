"""Takes many real architectures through three precisions, and checks what the default callback finds in each."""
