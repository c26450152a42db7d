"""What earlier releases stored, brought into today's formats."""
