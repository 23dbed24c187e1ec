"""What an operator's definition is made of, and where definitions are kept."""
