"""What is refused or resolved before any weights load."""
